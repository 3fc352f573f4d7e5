module github.com/weftccl/weft/ci/compat

go 1.26.0

require (
	golang.org/x/exp v0.0.0-20260218203240-3dfff04db8fa
	golang.org/x/tools v0.54.0
)

require (
	golang.org/x/mod v0.44.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
)
