#!/usr/bin/env bash
# Fetches the last commit as users do, from a git URL with no tags.
set -euo pipefail
source .ci/lib.sh
need_history

weft=github.com/weftccl/weft
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git init -q --bare -b main "$scratch/weft"
git -C "$scratch/weft" fetch -q --no-tags "$PWD" HEAD:main

# A module cache of its own, filled from the real one where that is possible.
GOPROXY=file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)
export GOPROXY GOMODCACHE=$scratch/cache GOFLAGS="$GOFLAGS -modcacherw" GOPRIVATE=$weft GONOSUMDB='*'
export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.file://$scratch/weft.insteadOf GIT_CONFIG_VALUE_0=https://$weft

# user PACKAGE: enter a new module that imports the package.
user() {
	cd "$(mktemp -d -p "$scratch")"
	printf 'module user\ngo 1.26.0\n' >go.mod
	printf 'package user\nimport _ "%s"\n' "$1" >user.go
}
get() { go get "$@" 2> >(grep -Ev '^go: (downloading|added|upgraded)' >&2); }
# builds_without PATTERN: build, and fail if a module that matches is required.
builds_without() {
	local graph
	go build .
	graph=$(go mod graph)
	! grep -E "$1" <<<"$graph"
}

user $weft/examples/bucket
get $weft/examples/bucket
builds_without 'gomlx|gonum|prometheus'

user $weft/weftprom
get $weft/weftprom
builds_without 'gomlx|gonum'

# The release has weftprom inside weft's module. Its users may upgrade either first.
for upgrades in "$weft/weftprom@latest" "$weft@latest $weft/weftprom@latest"; do
	user $weft/weftprom
	get "$weft@$released"
	go mod tidy 2>/dev/null
	for upgrade in $upgrades; do get "$upgrade"; done
	builds_without 'gomlx|gonum'
	go list -m $weft/weftprom
done
