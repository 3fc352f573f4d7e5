package engine

import (
	"slices"
	"testing"

	"github.com/weftccl/weft/internal/base/reduce"
	"github.com/weftccl/weft/internal/sched"
)

func FuzzFacts(f *testing.F) {
	sample := facts{1 << 60, 2, 3, 4, 5, 6, 7, 8, true, false}
	if got := decodeFacts(sample.encode()); got != sample {
		f.Fatalf("%+v came back as %+v", sample, got)
	}
	f.Add(sample.encode())
	f.Add([]byte{1})
	f.Fuzz(func(t *testing.T, b []byte) {
		if once := decodeFacts(b); decodeFacts(once.encode()) != once {
			t.Errorf("%x does not survive a round trip", b)
		}
	})
}

func allReduce(count int) Signature {
	return Sign(Kind(sched.AllReduce), reduce.Float32, reduce.Sum, 0, count)
}

func TestJournalRemembersRunsOfCalls(t *testing.T) {
	var j journal
	const repeats = 3
	for i := range repeats * (journalRuns + 1) {
		if repeated := j.record(allReduce(i / repeats)); repeated != (i%repeats != 0) {
			t.Fatalf("call %d: repeated is %v", i+1, repeated)
		}
	}
	for seq, want := range map[uint64]int{3: -1, 4: 1, 6: 1, 7: 2, 3075: 1024, 3076: -1} {
		if got, ok := j.lookup(seq); ok != (want >= 0) || ok && got != allReduce(want) {
			t.Errorf("call %d is %v, %v; want a count of %d", seq, got, ok, want)
		}
	}
	if calls, bytes := j.totals(); calls != 3075 || bytes != repeats*4*1024*1025/2 {
		t.Errorf("%d calls of %d bytes", calls, bytes)
	}
}

func TestTagsNeverMatchAgainAfterADifference(t *testing.T) {
	var a, b journal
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

func TestHomesAreSpreadEvenly(t *testing.T) {
	cpus, ranks := []int{4, 5, 8, 9}, []int{10, 11, 12, 13, 14, 15, 16, 17, 18}
	for _, test := range []struct {
		rank, rivals, cpu int
		mates             []int
	}{
		{11, 2, -1, nil}, {12, 3, 8, nil}, {13, 4, 9, nil}, {11, 8, 5, []int{15}}, {14, 9, 4, []int{10, 18}},
	} {
		cpu, mates := survey{rivals: ranks[:test.rivals]}.home(test.rank, cpus)
		if cpu != test.cpu || !slices.Equal(mates, test.mates) {
			t.Errorf("%+v: got processor %d, with %v", test, cpu, mates)
		}
	}
}
