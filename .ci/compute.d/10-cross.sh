#!/usr/bin/env bash
# Builds for every supported system, with no C compiler.
set -euo pipefail

export CGO_ENABLED=0
for target in linux/amd64 linux/arm64 darwin/arm64; do
	export GOOS=${target%/*} GOARCH=${target#*/}
	# The one package that needs cgo is the C library.
	packages=$(go list -e ./... | grep -v /cmd/libweft)
	xargs go vet <<<"$packages" # which type-checks the tests too
	go build -o /dev/null ./cmd/weft
done
