// Package bucket sums gradients over the ranks while the backward pass goes on.
//
// The gradients lie end to end in one slice, in the order in which they get
// ready. Each time that a bucket's worth is ready, an allreduce starts on it.
package bucket

import (
	"cmp"
	"context"

	"github.com/weftccl/weft"
)

// Gradients holds one step's gradients. It is for one goroutine.
type Gradients struct {
	values   []float32
	starts   []int // of each gradient, and then the end
	capacity int   // of a bucket, in values

	ready    int // gradients
	sent     int // values
	requests []*weft.Request
}

// New makes room for gradients of the given lengths. Small buckets start
// sooner, and large ones make fewer calls.
func New(lengths []int, bucketBytes int) *Gradients {
	g := &Gradients{starts: []int{0}, capacity: bucketBytes / 4}
	for i, length := range lengths {
		g.starts = append(g.starts, g.starts[i]+length)
	}
	g.values = make([]float32, g.starts[len(lengths)])
	return g
}

// Next returns the next gradient, for the caller to fill in before Ready.
func (g *Gradients) Next() []float32 { return g.At(g.ready) }

// Ready hands over the gradient that Next returned. It is weft's until Wait returns.
func (g *Gradients) Ready(ctx context.Context, c *weft.Comm) {
	g.ready++
	if end := g.starts[g.ready]; end-g.sent >= g.capacity || end == len(g.values) {
		bucket := g.values[g.sent:end]
		g.requests = append(g.requests, weft.StartAllReduce(ctx, c, bucket, bucket, weft.Sum))
		g.sent = end
	}
}

// Wait ends the step. After an error the gradients hold anything.
func (g *Gradients) Wait() (err error) {
	for _, request := range g.requests {
		err = cmp.Or(err, request.Wait())
	}
	g.ready, g.sent = 0, 0
	g.requests = g.requests[:0]
	return err
}

// At returns one gradient: after Wait, its sum over the ranks.
func (g *Gradients) At(i int) []float32 { return g.values[g.starts[i]:g.starts[i+1]] }

// All returns the gradients end to end.
func (g *Gradients) All() []float32 { return g.values }
