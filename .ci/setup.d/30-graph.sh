# shellcheck shell=bash
# Runs the planner as another architecture.
apt_install qemu-user
