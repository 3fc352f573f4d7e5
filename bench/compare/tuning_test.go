package main

import (
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/tuning"
)

// tuningCases has, for each optimization, the call that it exists for. Those
// with more than 2 ranks are for oversubscribed hosts, but for CopyOnce.
var tuningCases = []struct {
	name       tuning.Switch
	transport  string
	ranks      int
	collective string
	size       human.Size
	flags      string
}{
	{tuning.AdaptiveSpin, "shm", 8, "pingpong", 8, ""},
	{tuning.PartnerSpin, "shm", 8, "pingpong", mib, ""},
	{tuning.SameCoreSpin, "shm", 4, "allreduce", 8, ""},
	{tuning.PreferredCPU, "shm", 8, "allreduce", 8, ""},
	{tuning.InlineRepeat, "shm", 2, "broadcast", 8, ""},
	{tuning.EarlyMode, "shm", 2, "allreduce", kib, ""},
	{tuning.PrefetchSlot, "shm", 2, "allreduce", kib, ""},
	{tuning.BatchSlotWait, "shm", 2, "broadcast", 8, ""},
	{tuning.PlainStore, "shm", 2, "broadcast", 8, ""},
	{tuning.CopyOnce, "shm", 8, "allreduce", mib, ""},
	{tuning.StreamStores, "shm", 2, "allreduce", 64 * mib, ""},
	{tuning.StreamToPeer, "shm", 2, "allreduce", 64 * mib, "--alloc"},
	{tuning.GroupByCore, "shm", 8, "allreduce", mib, ""},
	{tuning.Leaders, "socket", 8, "allreduce", kib, ""},
	{tuning.LongRunAhead, "shm", 3, "broadcast", 8, ""},
	{tuning.Swap, "shm", 2, "allgather", 64 * kib, ""},
	{tuning.Coalesce, "socket", 2, "broadcast", 8, ""},
	{tuning.DelayReads, "socket", 2, "broadcast", 8, ""},
	{tuning.JoinHeader, "socket", 2, "broadcast", 8, ""},
	{tuning.ReadAhead, "socket", 2, "pingpong", 8 * kib, ""},
	{tuning.Vmsplice, "socket", 2, "allreduce", 4 * mib, ""},
	{tuning.StreamEachWay, "socket", 2, "allreduce", mib, ""},
	{tuning.Reno, "socket", 2, "allreduce", 4 * mib, ""},
	{tuning.ShmPrefetch, "shm", 2, "pingpong", kib, ""},
	{tuning.ShmStreamStores, "shm", 2, "pingpong", 64 * mib, ""},
	{tuning.ShmRouteTiming, "shm", 2, "pingpong", mib, ""},
}

// BenchmarkTuning builds weft without each optimization in turn, and reports its
// time over that of the normal build. An iteration is one round of both.
func BenchmarkTuning(b *testing.B) {
	r := &runner{options: &options{loops: 3, loopTime: 12 * time.Millisecond}}
	binary := func(b *testing.B, off tuning.Switch) string {
		path := filepath.Join(b.TempDir(), "weft")
		ldflags := "-ldflags=-w -X github.com/weftccl/weft/internal/base/tuning.off=" + off
		if err := buildWeft(b.Context(), ".", path, string(ldflags), "-tags=no"+string(off)); err != nil {
			b.Fatal(err)
		}
		return path
	}
	normal := binary(b, "")
	for _, c := range tuningCases {
		b.Run(string(c.name), func(b *testing.B) {
			if testing.Short() && c.name != tuning.Swap {
				b.Skip("links weft again")
			}
			if c.name == tuning.CopyOnce && runtime.NumCPU() < c.ranks {
				b.Skip("needs a core for each rank")
			}
			if c.name != tuning.CopyOnce && c.ranks > 2 && runtime.NumCPU() != 2 {
				b.Skip("needs exactly 2 cores: run it under taskset")
			}
			s := suite{against: againstBuild, ranks: []int{c.ranks}, collectives: []string{c.collective}, sizes: []human.Size{c.size}}
			t := s.tables([]string{c.transport})[0]
			flags := strings.Fields(c.flags)
			order := []contender{weftContender(t, "weft", normal, flags...), weftContender(t, "off", binary(b, c.name), flags...)}
			for b.Loop() {
				if err := r.runRound(b.Context(), t, order); err != nil || len(t.Failures) > 0 {
					b.Fatal(err, t.Failures)
				}
			}
			b.ReportMetric(median(t.Cells[0].Weft)*1000, "ns/op")
			b.ReportMetric(t.Cells[0].ratio(), "off/on")
		})
	}
}
