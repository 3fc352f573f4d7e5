#!/usr/bin/env bash
# Builds for every supported system, with no C compiler.
set -euo pipefail
source .ci/lib.sh

export CGO_ENABLED=0
# The one package that needs cgo is the C library.
mapfile -t packages < <(go list -e -f '{{if .GoFiles}}{{.ImportPath}}{{end}}' ./... | grep -v /cmd/libweft)
go build "${packages[@]}"
GOOS=linux GOARCH=arm64 go build "${packages[@]}"
GOOS=darwin GOARCH=arm64 go build -gcflags='all=-N -l -dwarf=false' "${packages[@]}" # only compiled, so not optimized
