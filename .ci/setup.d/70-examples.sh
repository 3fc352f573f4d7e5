# shellcheck shell=bash
# What the example trainer learns from.
apt_install dataset-fashion-mnist
