#!/usr/bin/env bash
# Runs the tests. A test whose peer, VM or privilege is missing skips with a
# reason, or fails under CI=true. .ci/run installs what they need.
#
#   ./test.sh          everything
#   ./test.sh quick    only the short tests of the main module
set -euo pipefail
cd "$(dirname "$0")"
source .ci/lib.sh

case $* in
"") ;;
quick | -quick | --quick) exec go test -short -p 3 ./... ;;
*)
	echo "usage: ./test.sh [quick]" >&2
	exit 2
	;;
esac

# The linter has vetted the code.
test_modules() {
	for module in $(modules); do
		go test -C "$module" -vet=off -timeout 15m ./...
	done
}

# The packages that share state between goroutines. The tests left out vary only the schedule or the arithmetic.
race() {
	local schedules='EveryAlgorithm|Collectives|Stages|LargeCalls|Uneven|Skewed|AllToAllV'
	local arithmetic='Averages|Reproducible|EveryTypeAndOp|EveryRankGets|BitsBools|Scaled'
	GORACE=atexit_sleep_ms=0 go test -vet=off -timeout 15m -race -short -skip "^Test($schedules|$arithmetic)" \
		. ./transport/... ./internal/{control,engine,host}/... ./internal/{faulttest,ncclexport,plan/measure,base/trace}
}

scripts() {
	for script in "$1"/*.sh; do step "$script" bash -euo pipefail "$script"; done
}

# What only computes, and has no deadline, takes the processor time that waiting tests leave.
start_spare scripts .ci/compute.d
step "tests" test_modules
step "race detector" race
scripts .ci/test.d
finish_spare
