package fakecuda

import (
	"errors"
	"sync/atomic"

	"github.com/weftccl/weft/internal/host/cuda"
)

// gpu is a [cuda.GPU].
type gpu struct {
	d       *Driver
	ordinal int
	counted bool

	entered atomic.Bool
	closed  bool
}

func (g *gpu) Device() cuda.Device {
	g.d.mu.Lock()
	defer g.d.mu.Unlock()
	return g.d.describe(g.ordinal)
}

func (g *gpu) Close() error {
	g.d.mu.Lock()
	defer g.d.mu.Unlock()
	g.d.open -= count(g.counted && !g.closed)
	g.closed = true
	return nil
}

func (g *gpu) Enter() error {
	g.d.mu.Lock()
	defer g.d.mu.Unlock()
	if g.closed {
		return g.d.fault(errors.New("a GPU was entered after Close"))
	}
	if g.entered.Swap(true) {
		return g.d.fault(errors.New("a GPU was entered twice, or by two goroutines"))
	}
	return nil
}

func (g *gpu) Leave() {
	g.d.mu.Lock()
	defer g.d.mu.Unlock()
	if !g.entered.Swap(false) {
		_ = g.d.fault(errors.New("a GPU was left without Enter"))
	}
}

// lock starts every method that needs a context, and returns what to defer.
func (g *gpu) lock() *Driver {
	g.d.mu.Lock()
	if !g.entered.Load() {
		_ = g.d.fault(errors.New("a GPU was used outside Enter and Leave"))
	}
	return g.d
}

func (d *Driver) unlock() { d.mu.Unlock() }
