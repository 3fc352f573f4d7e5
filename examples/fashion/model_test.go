package main

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/examples/bucket"
)

func TestGradientsMatchFiniteDifferences(t *testing.T) {
	c, err := weft.Join(t.Context(), weft.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	m, lengths := newModel(rand.New(rand.NewPCG(5, 6)), 3, 5, 4)
	inputs, labels := asMatrix([]float32{1, -2, 0.5, 0.3, 0.7, -1}, 3), []byte{3, 0}
	lossAndGradients := func() (float64, []float32) {
		g := bucket.New(lengths, 64)
		loss := m.backward(t.Context(), c, g, m.forward(inputs), labels, len(labels))
		if err := g.Wait(); err != nil {
			t.Fatal(err)
		}
		return loss, g.All()
	}
	loss, gradients := lossAndGradients()
	for i, was := range m.parameters {
		const nudge = 1e-3
		m.parameters[i] += nudge
		nudged, _ := lossAndGradients()
		m.parameters[i] = was
		if slope := (nudged - loss) / nudge; math.Abs(slope-float64(gradients[i])) > 0.01 {
			t.Errorf("parameter %d: gradient %g, slope %g", i, gradients[i], slope)
		}
	}
}
