#!/usr/bin/env bash
# Runs the verbs back end on Soft-RoCE devices, in one boot of a virtual machine:
# everything with the system's rdma-core, then all but the faults with rdma-core 65.
set -euo pipefail
source .ci/lib.sh

CGO_ENABLED=0 go vet -tags nodlopen ./transport/ib/...

newer=$WEFT_TOOLS/rdma-core
if ! command -v qemu-system-x86_64 >/dev/null || [ "$(uname -m)" != x86_64 ] || [ ! -d "$newer" ]; then
	echo "skipping Soft-RoCE: needs qemu-system-x86_64 on x86-64, and rdma-core in $newer"
	[ "${CI:-}" != true ]
	exit
fi

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
CGO_ENABLED=0 go test -c -o "$build/ib.test" ./transport/ib

cd transport/ib
RDMA_VM_CPUS=1 RDMA_VM_DEVICES=4 RDMA_VM_TIMEOUT=600 ../../.ci/rdma-vm bash -ec '
	"$1" -test.v -test.run "^Test(Adapter|Guest)"
	PATH=$2/bin:$PATH LD_LIBRARY_PATH=$2/lib "$1" -test.v -test.run "^TestAdapter|^TestGuestXDR"
' - "$build/ib.test" "$newer" | grep -v '^=== '
