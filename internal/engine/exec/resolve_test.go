package exec

import (
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/host/hostshm"
	"github.com/weftccl/weft/internal/plan"
	"github.com/weftccl/weft/internal/sched"
)

func TestOpsInARegion(t *testing.T) {
	for _, test := range []struct {
		ranks int
		c     sched.Collective
		algo  string
		g     geometry
		want  string
	}{
		{3, sched.AllReduce, "shared", geometry{tile: 8, float: true, prefetch: true}, "copy post mode wait wait claim sum"},
		{2, sched.AllReduce, "shared", geometry{tile: 2048, prefetch: true}, "copy post claim wait sum"},
		{2, sched.AllGather, "shared", geometry{tile: 8, float: true}, "copy post copy wait copy"},
		{2, sched.AllReduce, "shared-ring", geometry{tile: 256 << 10}, "copy post wait sum post wait vectors"},
		{3, sched.AllReduce, "shared-ring", geometry{tile: 256 << 10}, "copy post wait sum post wait sum post wait once wait once"},
		{3, sched.AllReduce, "shared-ring", geometry{tile: 256 << 10, stream: true}, "copy post wait sum post wait sum post wait vectors wait vectors"},
	} {
		ranks := make([]plan.RankInfo, test.ranks)
		for i := range ranks {
			ranks[i] = plan.RankInfo{Shm: true}
		}
		x := New(&Env{Size: test.ranks})
		x.planner = plan.New(ranks, plan.Options{Algo: test.algo})
		x.local.region = new(hostshm.Region)
		p := x.build(x.planner.Choose(test.c, plan.SizeClass(test.g.tile)), programKey{})
		p.resolve(&p.last, test.g)
		if got := describeOps(p.last.ops); got != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
}

func describeOps(ops []op) string {
	names := map[opcode]string{opPost: "post", opWait: "wait", opCopy: "copy", opCopyOnce: "once", opCopyTee: "vectors"}
	var words []string
	for _, o := range ops {
		if o.readsMode {
			words = append(words, "mode")
		}
		if o.code.combines() {
			names[o.code] = "sum"
		}
		words = append(words, names[o.code])
		if o.claim > 0 {
			words = append(words, "claim")
		}
	}
	return strings.Join(words, " ")
}
