//go:build !amd64 && !arm64

package fpmode

const standard, flags = 0, 0

// Unusual is empty, since no mode can be set here.
var Unusual map[string]Mode

func get() Mode { return standard }
func set(Mode)  {}
