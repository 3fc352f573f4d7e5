package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// BenchmarkUnshaped compares an allreduce of two hosts whose link only the processor
// limits, and prints a table in Markdown. An iteration is one round.
func BenchmarkUnshaped(b *testing.B) {
	r := &runner{options: &options{peers: []string{"openmpi5", "mpich", "gloo"}, loops: 1, loopTime: 20 * time.Millisecond}, dir: b.TempDir(), log: b.Output()}
	s := suite{against: againstPeers, ranks: []int{2}, collectives: collectives[:1], sizes: []human.Size{8, mib, 16 * mib, 128 * mib}}
	t := s.tables([]string{"socket"})[0]
	t.Protected = true
	if err := r.prepare(b.Context(), []*table{t}); err != nil {
		testenv.Missing(b, "%v", err)
	}
	c := layout{hosts: 2, ranks: 1, nics: 1}.build(b, 0)
	order := []contender{c.weftContender(b, "weft", r.weft, "auto"), c.weftContender(b, checksummed, r.weft, "off")}
	for _, p := range r.found {
		order = append(order, c.contenders(b, p)...)
	}
	for b.Loop() {
		if err := r.runRound(b.Context(), t, order); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(0, "ns/op")
	fmt.Printf("\n%s\n\n", r.setup())
	t.print(os.Stdout)
}

func (c *cluster) weftContender(b *testing.B, name, binary, encrypt string) contender {
	return contender{name: name, isWeft: true, launch: func(args []string) []byte {
		var cmds []*netns.Cmd
		for rank, host := range c.hosts {
			cmd := host.Exec(append([]string{binary, "bench"}, args...)...)
			cmd.Env = slices.Concat(cmd.Env, testrank.Env(rank, c.size(), c.hosts[0].Addr("eth0"), 29500),
				[]string{"WEFT_ENCRYPT=" + encrypt, "WEFT_TOKEN=unshaped"})
			cmds = append(cmds, cmd)
		}
		return firstOutput(b, cmds)
	}}
}

// contenders lists the ways to run a peer that win some cell on loopback. Where
// cores are few, each rank is bound to one, as there.
func (c *cluster) contenders(b *testing.B, p peer) (all []contender) {
	add := func(setting string, covers func(*cell) bool, commands func(args []string) []*netns.Cmd) {
		launch := func(args []string) []byte { return firstOutput(b, commands(args)) }
		all = append(all, contender{name: p.name + setting, covers: covers, launch: launch})
	}
	few := runtime.NumCPU() <= 4
	if few && p.name != "gloo" {
		script := fmt.Sprintf("#!/bin/sh\nexec taskset -c $((${PMIX_RANK:-$PMI_RANK} %% %d)) '%s' \"$@\"\n", runtime.NumCPU(), p.program)
		p.program = c.write(b, p.name+"-bound", script)
	}
	openMPI := func(flags string) func([]string) []*netns.Cmd {
		return func(args []string) []*netns.Cmd { return c.openMPI(b, p, "--bind-to none"+flags, args) }
	}
	switch p.name {
	case "gloo":
		add("", allreduceIn(mib, huge), func(args []string) []*netns.Cmd {
			cmds := c.gloo(b, p, args)
			for i := 0; few && i < len(cmds); i++ {
				cmds[i].Env = append(cmds[i].Env, "GLOO_BENCH_BIND=1")
			}
			return cmds
		})
	case "mpich":
		// Its ranks reach their launcher by descriptors, so each can enter a host's network by itself.
		script := "#!/bin/sh\n"
		for rank, host := range c.hosts {
			script += fmt.Sprintf("[ $PMI_RANK != %d ] || exec %s '%s' \"$@\"\n", rank, strings.Join(host.NetworkOnly(), " "), p.program)
		}
		p.program = c.write(b, "mpich-on-host", script)
		all = p.hydra(&table{Ranks: c.size()}, slices.Concat(keepHeap, mpichOverTCP, []string{"FI_TCP_IFACE=eth0"}))
	default:
		add(" default", nil, openMPI(""))
		add(" doubling", allreduceIn(0, mib), openMPI(eagerTCP+force+"3"))
		add(" ring", allreduceIn(mib, 16*mib), openMPI(force+"4"))
		add(" segmented", allreduceIn(mib, huge), openMPI(force+"5"))
	}
	return all
}
