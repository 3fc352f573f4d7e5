#!/usr/bin/env bash
# Builds for every supported system, with no C compiler.
set -euo pipefail
source .ci/lib.sh

export CGO_ENABLED=0
go build -o /dev/null ./cmd/weft # the linter has vetted this system's code
for target in linux/arm64 darwin/arm64; do
	export GOOS=${target%/*} GOARCH=${target#*/}
	# The one package that needs cgo is the C library.
	packages=$(go list -e ./... | grep -v /cmd/libweft)
	xargs go vet -asmdecl <<<"$packages" # which type-checks the tests too
	go build -o /dev/null ./cmd/weft
done
