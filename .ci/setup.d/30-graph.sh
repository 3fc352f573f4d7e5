# shellcheck shell=bash
# Runs the planner as another architecture, and draws the DOT output.
apt_install qemu-user graphviz
