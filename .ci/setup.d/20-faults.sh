# shellcheck shell=bash
# The fault tests reset connections, reject packets and hide processes.
apt_install gcc iproute2 nftables util-linux
