# shellcheck shell=bash
# Two releases of rdma-core, one from before active_speed_ex and one from after,
# and what .ci/rdma-vm needs to boot a guest with Soft-RoCE.
apt_install gcc libibverbs-dev ibverbs-providers ibverbs-utils iproute2 qemu-system-x86 busybox-static cpio kmod
conda_env rdma-core 'rdma-core=65'
