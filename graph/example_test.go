package graph_test

import (
	"fmt"
	"log"

	"github.com/weftccl/weft/graph"
)

// Plan the rings of a job on two hosts. For this machine's graph, use
// graph.Detect(os.DirFS("/")).
func Example() {
	g, err := graph.ReadFile("testdata/eight-gpus.xml")
	if err != nil {
		log.Fatal(err)
	}
	host := graph.Host{Graph: g, Seats: g.Seats(0)}
	plan, err := graph.PlanRings([]graph.Host{host, host}, graph.PlanOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d ranks, %g GB/s of at most %g\n", len(plan.Channels[0].Ranks()), plan.GBs(), plan.BoundGBs)
	// Output: 16 ranks, 168 GB/s of at most 168
}
