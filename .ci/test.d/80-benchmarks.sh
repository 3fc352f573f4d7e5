#!/usr/bin/env bash
# Runs each benchmark once, to show that it still works. The figures mean nothing.
set -euo pipefail

once() { go test -run '^$' -bench . -benchtime 1x -short "$@" | grep -Ev '^(goos|goarch|pkg|cpu|PASS|Benchmark\S+\s+1\s)'; }

mapfile -t packages < <(git grep -l '^func Benchmark' -- '*_test.go' | xargs dirname | sort -u | grep -Evx 'bench/(soak|compare)')
once "${packages[@]/#/./}" -skip 'KernelMemory/./(int|float16|float64)|Join16/[^f]|PlanAtTheLimits'
once ./bench/compare -bench Tuning/Swap # each of its cases links weft anew
once ./bench/compare -bench Hosts -peers=
once ./bench/soak -resets 30 -flaps 1 -jobs 1 -kills 1 -freezes 1 -replacements 2
