#!/usr/bin/env bash
# Ranks on different processors must derive the same plan. Go fuses floating-point
# operations on arm64, so the tests that hold plans to known ones run there too.
set -euo pipefail
source .ci/lib.sh

if ! command -v qemu-aarch64 >/dev/null; then
	missing "the planner on arm64: needs qemu-aarch64 (package qemu-user)"
fi
GOARCH=arm64 CGO_ENABLED=0 go test -exec qemu-aarch64 -run 'SameEverywhere|Golden' ./graph ./internal/plan
