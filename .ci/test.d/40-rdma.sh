#!/usr/bin/env bash
# Runs the verbs back end on Soft-RoCE devices, in one boot of a virtual machine:
# everything with the system's rdma-core, then all but the faults with rdma-core 65.
set -euo pipefail
source .ci/lib.sh

CGO_ENABLED=0 go vet -tags nodlopen ./transport/ib/...

newer=$WEFT_TOOLS/rdma-core
if ! command -v qemu-system-x86_64 >/dev/null || [ "$(uname -m)" != x86_64 ] || [ ! -d "$newer" ]; then
	missing "Soft-RoCE: needs qemu-system-x86_64 on x86-64, and rdma-core in $newer"
fi

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
CGO_ENABLED=0 go test -c -o "$build/ib.test" ./transport/ib

cd transport/ib
WEFT_TEST_RDMA=vm RDMA_VM_CPUS=1 RDMA_VM_DEVICES=4 RDMA_VM_TIMEOUT=${RDMA_VM_TIMEOUT:-600} ../../.ci/rdma-vm bash -euo pipefail -c '
	# all_pass PATTERN fails unless some tests match, and each passes rather than skips.
	all_pass() {
		"$0" -test.v -test.run "$1" | tee /tmp/results
		diff <("$0" -test.list "$1" | grep ^Test || echo "no test matches") <(sed -n "s/^--- PASS: \(\w*\).*/\1/p" /tmp/results)
	}
	all_pass "^Test(Adapter|Guest)"
	PATH=$1/bin:$PATH LD_LIBRARY_PATH=$1/lib all_pass "^TestAdapter|^TestGuestXDR"
' "$build/ib.test" "$newer" | grep -v '^=== '
