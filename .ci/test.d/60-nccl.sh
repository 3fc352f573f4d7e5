#!/usr/bin/env bash
# Hosts a plugin without cgo, and runs the NCCL export over Soft-RoCE.
set -euo pipefail
source .ci/lib.sh

CGO_ENABLED=0 go vet -tags nodlopen ./transport/ncclnet
CGO_ENABLED=0 go test -run 'InitAndFinalize|Job' ./transport/ncclnet

if ! command -v qemu-system-x86_64 >/dev/null || [ "$(uname -m)" != x86_64 ]; then
	missing "the export over Soft-RoCE: needs qemu-system-x86_64 on x86-64"
fi

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
go build -trimpath -buildmode=c-shared -o "$build/libnccl-net-weft.so" ./cmd/libweft
cc -O2 -DVERSION=12 -Icmd/libweft -o "$build/host" cmd/libweft/testdata/nccl_host.c -pthread -ldl
cc -shared -fPIC -o "$build/dmabuf.so" transport/ib/testdata/dmabuf.c -l:libibverbs.so.1

RDMA_VM_DEVICES=1 RDMA_VM_PCI=1 RDMA_VM_TIMEOUT=300 .ci/rdma-vm bash -euo pipefail -c '
	host() { "$0/host" "$0/libnccl-net-weft.so" "$@"; }
	host devices | grep "^weft rxe0 [1-9][0-9]* /sys/devices/pci"
	WEFT_TRANSPORT=socket host devices | grep "^weft rail0 [1-9][0-9]* /sys/devices/pci"
	host open-requests 2>&1 | grep "connected.* transport=ib"
	[ "$(cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts)" -gt 32 ]
	LD_PRELOAD=$0/dmabuf.so host gpu
' "$build"
