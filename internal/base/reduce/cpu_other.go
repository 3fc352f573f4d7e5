//go:build !amd64 && !arm64

package reduce

func usable() []*assembly { return []*assembly{nil} }
