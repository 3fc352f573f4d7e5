#!/usr/bin/env bash
# Holds the Go API and weft.h to the release, and runs the release's documented
# programs on today's code.
set -euo pipefail
source .ci/lib.sh
need_history

here=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
old=$scratch/old
mkdir "$old" "$scratch/user"
git archive "$released" | tar -x -C "$old"
go run -C .ci/compat . "$old" "$here"

# shown LANGUAGE PAGE: print the code that a page of the release shows.
shown() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{//!p}" "$old/$2"; }
# both_print TEXT PROGRAM: run two ranks, which must each print the text.
both_print() { test "$("$scratch/weft" run -n 2 "$2" | grep -cF "$1")" = 2; }

go build -o "$scratch" ./cmd/weft
go build -trimpath -buildmode=c-shared -o "$scratch/libweft.so" ./cmd/libweft
cd "$scratch/user"

shown c docs/c-api.md | cc -x c - -I"$old/cmd/libweft" -L"$scratch" -lweft -Wl,-rpath,"$scratch" -o sum
both_print "sum 3" ./sum

cat >main.go <<EOF
package main
import ("context"; "fmt"; "github.com/weftccl/weft")
func check(err error) { if err != nil { panic(err) } }
func main() {
$(shown go README.md)
}
EOF
mkdir examples bucket
cp "$old/example_test.go" examples
cp "$old/examples/bucket/bucket_test.go" bucket
cp -r "$old/transport/testdata/unixsock" "$here/go.sum" .
go mod init user 2>/dev/null
go mod edit -require github.com/weftccl/weft@v0.0.0 -replace "github.com/weftccl/weft=$here"
go build -mod=mod -o readme .
both_print "[2 4 6]" ./readme
go test -mod=mod -vet=off -run 'Example|Buckets|Conformance' ./examples ./bucket ./unixsock
