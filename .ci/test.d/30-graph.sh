#!/usr/bin/env bash
# Ranks on different processors must derive the same plan. Go fuses floating-point
# operations on arm64, so the test that holds plans to a digest runs there too.
set -euo pipefail

if ! command -v qemu-aarch64 >/dev/null; then
	echo "skipping the planner on arm64: needs qemu-aarch64 (package qemu-user)"
	[ "${CI:-}" != true ]
	exit
fi
GOARCH=arm64 CGO_ENABLED=0 go test -exec qemu-aarch64 -run SameEverywhere ./graph
