# shellcheck shell=bash
# A C compiler for the library and the test plugin, and hosts made of namespaces.
apt_install gcc libc6-dev iproute2
