#!/usr/bin/env bash
# Runs the tests. A test whose peer, VM or privilege is missing skips with a
# reason, or fails under CI=true. .ci/run installs what they need.
set -euo pipefail
cd "$(dirname "$0")"
source .ci/lib.sh

cross_build() (
	export CGO_ENABLED=0
	for target in linux/amd64 linux/arm64 darwin/arm64; do
		export GOOS=${target%/*} GOARCH=${target#*/}
		# The one package that needs cgo is the C library.
		go list -f '{{if .GoFiles}}{{.ImportPath}}{{end}}' ./... | grep -v /cmd/libweft | xargs go build
	done
)

step "tests" go test -timeout 15m ./...
step "race detector" go test -timeout 15m -race -short ./...
step "cross-builds" cross_build
for script in .ci/test.d/*.sh; do
	if [ -e "$script" ]; then step "$script" bash -euo pipefail "$script"; fi
done
