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

test_modules() {
	for module in $(modules); do
		go test -C "$module" -timeout 15m ./...
	done
}

cross_build() (
	export CGO_ENABLED=0
	for target in linux/amd64 linux/arm64 darwin/arm64; do
		export GOOS=${target%/*} GOARCH=${target#*/}
		# The one package that needs cgo is the C library.
		packages=$(go list -e ./... | grep -v /cmd/libweft)
		xargs go list -f '{{if .GoFiles}}{{.ImportPath}}{{end}}' <<<"$packages" | xargs go build
		xargs go vet <<<"$packages" # which type-checks the tests too
	done
	# Compiles and links the macOS tests, and runs true in place of each.
	xargs go test -exec true <<<"$packages"
)

# These packages compute on one goroutine, and are slow under the detector.
race() {
	go list ./... | grep -Ev '/(graph.*|plan|plan/place|planview|sched|agree|base/reduce.*|conventions)$' |
		xargs go test -timeout 15m -race -short
}

# The cross-builds take the processor time that waiting tests leave.
cross_log=$(mktemp)
(
	renice -n 19 -p "$(exec sh -c 'echo $PPID')" >/dev/null # macOS's bash has no BASHPID
	cross_build
) >"$cross_log" 2>&1 &
cross=$!
trap 'rm -f "$cross_log"' EXIT

finish_cross_build() {
	local status=0
	wait "$cross" || status=$?
	cat "$cross_log"
	return $status
}

step "tests" test_modules
step "race detector" race
step "cross-builds" finish_cross_build
for script in .ci/test.d/*.sh; do
	if [ -e "$script" ]; then step "$script" bash -euo pipefail "$script"; fi
done
