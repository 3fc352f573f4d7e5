// Command gomlx shows where weft goes in a GoMLX training step: between the
// graph that computes the gradients and the one that applies them.
//
//	weft run -n 2 ./gomlx
package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/examples/bucket"
)

const (
	steps, batch = 200, 32
	learningRate = 0.1
)

// The ranks learn these together, though each sees only some of the features.
var (
	trueWeights = []float32{2, -3, 0.5, 1}
	trueBias    = float32(4)
)

func main() {
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "gomlx:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	c, err := weft.Join(ctx, cfg)
	if err != nil {
		return err
	}
	return errors.Join(train(ctx, c), c.Close())
}

func train(ctx context.Context, c *weft.Comm) error {
	backend, err := simplego.New("") // XLA works alike
	if err != nil {
		return err
	}
	defer backend.Finalize()
	backward := graph.MustNewExec(backend, func(weights, bias, x, y *graph.Node) []*graph.Node {
		predicted := graph.Add(graph.Einsum("bf,f->b", x, weights), bias)
		return graph.Gradient(graph.ReduceAllMean(graph.Square(graph.Sub(predicted, y))), weights, bias)
	})
	descend := graph.MustNewExec(backend, func(parameter, sum *graph.Node) *graph.Node {
		return graph.Sub(parameter, graph.MulScalar(sum, learningRate/float64(c.Size())))
	})

	parameters := []*tensors.Tensor{tensors.FromValue(make([]float32, len(trueWeights))), tensors.FromScalar(float32(0))}
	buckets := bucket.New([]int{parameters[0].Size(), parameters[1].Size()}, 1<<20)
	random := rand.New(rand.NewPCG(1, uint64(c.Rank())))
	for range steps {
		x, y := examples(random, c)
		gradients, err := backward.Exec(parameters[0], parameters[1], x, y)
		if err != nil {
			return err
		}
		if err := sumOverRanks(ctx, c, buckets, gradients); err != nil {
			return err
		}
		for i := range parameters {
			if parameters[i], err = descend.Exec1(parameters[i], gradients[i]); err != nil {
				return err
			}
		}
	}
	fmt.Printf("weights %.2f, bias %.2f\n", parameters[0].Value(), parameters[1].Value())
	return nil
}

// sumOverRanks is the hook. A full bucket is on its way while the next
// gradients are still being copied from the device.
func sumOverRanks(ctx context.Context, c *weft.Comm, buckets *bucket.Gradients, gradients []*tensors.Tensor) (err error) {
	for _, gradient := range gradients {
		err = errors.Join(err, tensors.ConstFlatData(gradient, func(flat []float32) { copy(buckets.Next(), flat) }))
		buckets.Ready(ctx, c)
	}
	err = errors.Join(err, buckets.Wait())
	for i, gradient := range gradients {
		err = errors.Join(err, tensors.AssignFlatData(gradient, buckets.At(i)))
	}
	return err
}

// examples makes a batch in which only this rank's features vary.
func examples(random *rand.Rand, c *weft.Comm) (x [][]float32, y []float32) {
	for range batch {
		features, target := make([]float32, len(trueWeights)), trueBias
		for i := c.Rank() % len(features); i < len(features); i += c.Size() {
			features[i] = float32(random.NormFloat64())
			target += features[i] * trueWeights[i]
		}
		x, y = append(x, features), append(y, target)
	}
	return x, y
}
