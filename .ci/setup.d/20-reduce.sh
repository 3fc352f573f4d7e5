# shellcheck shell=bash
# Runs the NEON kernels on other processors.
apt_install qemu-user
