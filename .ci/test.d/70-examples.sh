#!/usr/bin/env bash
# The examples are a module of their own.
set -euo pipefail
go test -C examples ./...
