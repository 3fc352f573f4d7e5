#!/usr/bin/env bash
# Runs the benchmarks once, to show that they still work. The figures mean nothing.
set -euo pipefail

once() { go test -run '^$' -bench . -benchtime 1x -short "$@" | grep -Ev '^(goos|goarch|pkg|cpu|PASS|Benchmark\S+\s+1\s)'; }

mapfile -t packages < <(git grep -l '^func Benchmark' -- '*_test.go' | xargs dirname | sort -u | grep -Evx 'bench/(soak|compare)')
once ./bench/soak -resets 30 -flaps 1 -jobs 1 -kills 1 -freezes 1 -replacements 2 & # it mostly waits
soak=$!
once "${packages[@]/#/./}" -skip 'KernelMemory/./(int|float16|float64)|Join16/[^f]|PlanAt(TheLimits|Scale)'
once ./bench/compare -bench Tuning/Swap # each of its cases links weft anew
once ./bench/compare -bench Hosts -peers=
wait "$soak"
