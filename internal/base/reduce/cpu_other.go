//go:build !amd64 && !arm64

package reduce

func usable() []*isa { return []*isa{portable()} }
