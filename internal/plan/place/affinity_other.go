//go:build !linux

package place

func affinity() []int { return nil }
