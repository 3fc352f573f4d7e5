module github.com/weftccl/weft/weftprom

go 1.26.0

require github.com/prometheus/client_golang v1.25.0

require (
	github.com/Mellanox/rdmamap v1.2.0 // indirect
	github.com/beorn7/perks v1.0.1 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/ebitengine/purego v0.11.3 // indirect
	github.com/munnerz/goautoneg v0.0.0-20191010083416-a7dc8b61c822 // indirect
	github.com/prometheus/client_model v0.6.3 // indirect
	github.com/prometheus/common v0.72.0 // indirect
	github.com/prometheus/procfs v0.22.0 // indirect
	github.com/vishvananda/netlink v1.3.1 // indirect
	github.com/vishvananda/netns v0.0.5 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.44.0 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

// Users get this commit of weft or a later one. It must have all that weftprom
// calls, and this go.mod too, or two modules would provide the package.
require github.com/weftccl/weft v0.0.0-20261231131356-6eba7b21b094

// Only for work in this repository: a dependency's replace is ignored.
replace github.com/weftccl/weft => ../
