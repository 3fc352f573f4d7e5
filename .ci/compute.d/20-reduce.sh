#!/usr/bin/env bash
# Holds the NEON kernels to the portable Go kernels, under emulation.
set -euo pipefail
source .ci/lib.sh

if [ "$(go env GOHOSTARCH)" = arm64 ]; then
	exit 0 # go test has run them
fi
if ! command -v qemu-aarch64 >/dev/null; then
	missing "the NEON kernels: needs qemu-aarch64 (package qemu-user)"
fi
GOARCH=arm64 CGO_ENABLED=0 go vet ./internal/base/reduce ./internal/base/fpmode
GOARCH=arm64 CGO_ENABLED=0 go test -exec 'qemu-aarch64 -cpu cortex-a53' ./internal/base/reduce ./internal/base/fpmode
