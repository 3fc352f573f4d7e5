package weft_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/weftccl/weft"
)

// Under "weft run -n 4" or any other launcher, every rank prints the sum over
// all of them. Alone, the program is a job of one rank.
func Example() {
	ctx := context.Background()
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		log.Fatal(err)
	}
	comm, err := weft.Join(ctx, cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()

	grads := []float32{1, 2, 3}
	err = weft.AllReduce(ctx, comm, grads, grads, weft.Sum)
	fmt.Println(grads, err)
	// Output: [1 2 3] <nil>
}

// Each layer's gradients travel while the next layer's are computed.
func ExampleStartAllReduce() {
	ctx := context.Background()
	comm, err := weft.Join(ctx, weft.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()

	layers := [][]float32{{0.5, 1}, {2}}
	var requests []*weft.Request
	for _, grads := range layers {
		requests = append(requests, weft.StartAllReduce(ctx, comm, grads, grads, weft.Avg))
	}
	for _, r := range requests {
		err = errors.Join(err, r.Wait())
	}
	fmt.Println(layers, err)
	// Output: [[0.5 1] [2]] <nil>
}

// Groups of eight neighbouring ranks each get a communicator of their own.
func ExampleComm_Split() {
	ctx := context.Background()
	world, err := weft.Join(ctx, weft.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer world.Close()

	group, err := world.Split(ctx, world.Rank()/8, world.Rank())
	if err != nil {
		fmt.Println(err)
		return
	}
	defer group.Close()
	fmt.Println(group.Rank(), group.Size())
	// Output: 0 1
}

func ExampleAlloc() {
	ctx := context.Background()
	comm, err := weft.Join(ctx, weft.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()

	grads, free, err := weft.Alloc[weft.BFloat16](comm, 1<<20)
	if err != nil {
		fmt.Println(err)
		return
	}
	defer free.Close()
	grads[0] = weft.ToBFloat16(0.25)
	err = weft.AllReduce(ctx, comm, grads, grads, weft.Sum)
	fmt.Println(grads[0].Float32(), err)
	// Output: 0.25 <nil>
}
