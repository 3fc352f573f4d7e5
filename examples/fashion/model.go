package main

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/examples/bucket"
)

type matrix = blas32.General

func newMatrix(rows, cols int) matrix { return asMatrix(make([]float32, rows*cols), cols) }

func asMatrix(data []float32, cols int) matrix {
	return matrix{Rows: len(data) / cols, Cols: cols, Stride: cols, Data: data}
}

func row(m matrix, i int) []float32 { return m.Data[i*m.Stride:][:m.Cols] }

// model is a perceptron with a ReLU between its layers.
type model struct {
	layers []layer

	// parameters holds the layers from last to first, as their gradients come.
	parameters []float32
}

type layer struct {
	weights matrix // inputs by outputs
	bias    []float32
}

// newModel also returns the length of each gradient, in the order of the backward pass.
func newModel(random *rand.Rand, widths ...int) (m model, lengths []int) {
	total := 0
	for i := range len(widths) - 1 {
		total += (widths[i] + 1) * widths[i+1]
	}
	m = model{layers: make([]layer, len(widths)-1), parameters: make([]float32, total)}
	rest := m.parameters
	for i := range slices.Backward(m.layers) {
		in, out := widths[i], widths[i+1]
		m.layers[i] = layer{bias: rest[:out], weights: asMatrix(rest[out:][:in*out], out)}
		rest, lengths = rest[out+in*out:], append(lengths, out, in*out)
		for j := range in * out {
			m.layers[i].weights.Data[j] = float32(random.NormFloat64() * math.Sqrt(2/float64(in)))
		}
	}
	return m, lengths
}

// forward returns the input of each layer, and then the scores of the classes.
func (m model) forward(inputs matrix) []matrix {
	values := []matrix{inputs}
	for i, l := range m.layers {
		out := newMatrix(inputs.Rows, len(l.bias))
		for r := range out.Rows {
			copy(row(out, r), l.bias)
		}
		blas32.Gemm(blas.NoTrans, blas.NoTrans, 1, values[i], l.weights, 1, out)
		if i < len(m.layers)-1 {
			for j, v := range out.Data {
				out.Data[j] = max(v, 0)
			}
		}
		values = append(values, out)
	}
	return values
}

// backward hands each gradient to weft as soon as it is ready, so that the upper
// layers' cross the network while the lower ones' are computed. They are this
// rank's part of the mean over a batch of the given size.
func (m model) backward(ctx context.Context, c *weft.Comm, g *bucket.Gradients, values []matrix, labels []byte, batch int) (loss float64) {
	delta := values[len(m.layers)]
	for r, label := range labels {
		loss += crossEntropy(row(delta, r), int(label), 1/float64(batch)) / float64(len(labels))
	}
	for i, l := range slices.Backward(m.layers) {
		bias := g.Next()
		clear(bias)
		for j, d := range delta.Data {
			bias[j%len(bias)] += d
		}
		g.Ready(ctx, c)

		weights := g.Next()
		clear(weights)
		blas32.Gemm(blas.Trans, blas.NoTrans, 1, values[i], delta, 1, asMatrix(weights, delta.Cols))
		g.Ready(ctx, c)

		if i > 0 {
			below := newMatrix(delta.Rows, l.weights.Rows)
			blas32.Gemm(blas.NoTrans, blas.Trans, 1, delta, l.weights, 0, below)
			for j, v := range values[i].Data {
				if v == 0 {
					below.Data[j] = 0
				}
			}
			delta = below
		}
	}
	return loss
}

// crossEntropy returns one example's loss, and replaces its scores with the
// loss's gradient, times scale.
func crossEntropy(scores []float32, label int, scale float64) float64 {
	top, sum := slices.Max(scores), 0.0
	for _, score := range scores {
		sum += math.Exp(float64(score - top))
	}
	loss := math.Log(sum) - float64(scores[label]-top)
	for class, score := range scores {
		scores[class] = float32(math.Exp(float64(score-top)) / sum * scale)
	}
	scores[label] -= float32(scale)
	return loss
}

// correct counts the examples whose class gets the top score.
func (m model) correct(inputs matrix, labels []byte) (count int) {
	scores := m.forward(inputs)[len(m.layers)]
	for r, label := range labels {
		if slices.Index(row(scores, r), slices.Max(row(scores, r))) == int(label) {
			count++
		}
	}
	return count
}
