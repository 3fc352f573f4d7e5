package exec

import (
	"testing"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/sched"
)

func allReduce(count int) Signature {
	return Sign(Kind(sched.AllReduce), reduce.Float32, reduce.Sum, 0, count)
}

func TestJournalRemembersRunsOfCalls(t *testing.T) {
	var j Journal
	const repeats = 3
	for i := range repeats * (journalRuns + 1) {
		if repeated := j.record(allReduce(i / repeats)); repeated != (i%repeats != 0) {
			t.Fatalf("call %d: repeated is %v", i+1, repeated)
		}
	}
	for seq, want := range map[uint64]int{3: -1, 4: 1, 6: 1, 7: 2, 3075: 1024, 3076: -1} {
		if got, ok := j.Call(seq); ok != (want >= 0) || ok && got != allReduce(want).String() {
			t.Errorf("call %d is %v, %v; want a count of %d", seq, got, ok, want)
		}
	}
	if calls, bytes := j.Totals(); calls != 3075 || bytes != repeats*4*1024*1025/2 {
		t.Errorf("%d calls of %d bytes", calls, bytes)
	}
}

func TestTagsNeverMatchAgainAfterADifference(t *testing.T) {
	var a, b Journal
	a.record(allReduce(1))
	b.record(allReduce(2))
	for range 1000 {
		a.record(allReduce(3))
		b.record(allReduce(3))
		if a.tag == b.tag {
			t.Fatal("the tags met")
		}
	}
}
