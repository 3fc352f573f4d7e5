module github.com/weftccl/weft/examples/fashion

go 1.26.0

require (
	github.com/weftccl/weft v0.0.0
	gonum.org/v1/gonum v0.18.0
)

require (
	github.com/Mellanox/rdmamap v1.2.0 // indirect
	github.com/ebitengine/purego v0.11.3 // indirect
	github.com/vishvananda/netlink v1.3.1 // indirect
	github.com/vishvananda/netns v0.0.5 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.44.0 // indirect
)

replace github.com/weftccl/weft => ../..
