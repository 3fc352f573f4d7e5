package faulttest

import (
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
)

var paced = Role{Pause: 2 * time.Millisecond}

func TestResetsAreInvisible(t *testing.T) {
	slow(t)
	t.Parallel()
	t.Run("alone", func(t *testing.T) { resetAgainAndAgain(t, 5, 1) })
	t.Run("with workers", func(t *testing.T) { resetAgainAndAgain(t, 3, 2) })
}

func resetAgainAndAgain(t *testing.T, size, workers int) {
	t.Parallel()
	n := netns.New(t, 3)
	n.Rail("eth0")
	// The resets begin before the job has joined.
	j := Start(t, Options{Size: size, Hosts: n.Hosts, Env: withWorkers(workers)})
	for round, resets := 0, 0; resets < 300 || j.Ranks[0].Status().Steps < 50 || workers > 1 && !hasWorkers(j); round++ {
		resets += n.Hosts[round%3].ResetTCP()
		if round > 20 {
			j.Advance(j.Ranks[:1], 1)
		}
	}
	j.Finish(j.Ranks)
	if j.Ranks[0].Status().Reconnects == 0 {
		t.Errorf("no reconnect was counted\n%v", j)
	}
}

func TestRejectingFirewallIsInvisible(t *testing.T) {
	slow(t)
	t.Parallel()
	testenv.Program(t, "nft")
	n := netns.New(t, 2)
	n.Rail("eth0")
	j := Start(t, Options{Size: 2, Hosts: n.Hosts, Role: paced})
	j.Advance(j.Ranks, 20)
	n.Hosts[0].Run("nft", "add table inet f; add chain inet f c { type filter hook input priority 0; }; add rule inet f c meta l4proto tcp reject with tcp reset")
	time.Sleep(2 * time.Second) // the length of the fault
	n.Hosts[0].Run("nft", "flush ruleset")
	j.Advance(j.Ranks, 20)
	j.Finish(j.Ranks)
	if j.Ranks[1].Status().Reconnects == 0 {
		t.Errorf("the firewall reset nothing\n%v", j)
	}
}

func TestLosingTheRendezvousRailIsInvisible(t *testing.T) {
	slow(t)
	for _, how := range []string{"cut", "unplugged"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			n := netns.New(t, 2)
			rail := n.Rail("eth0")
			n.Rail("eth1")
			lose, restore := rail.Cut, rail.Mend
			if how == "unplugged" {
				lose, restore = rail.Unplug, rail.Plug
			}
			const peerTimeout = 5 * time.Second
			j := Start(t, Options{Size: 4, Hosts: n.Hosts, Role: paced, Env: []string{"WEFT_PEER_TIMEOUT=" + peerTimeout.String()}})
			j.Advance(j.Ranks, 20)
			lose(n.Hosts[0])
			time.Sleep(peerTimeout + time.Second) // a rank heard only on that rail is now declared dead
			j.Advance(j.Ranks, 50)
			if !strings.Contains(j.String(), "rail") {
				t.Errorf("no warning\n%v", j)
			}
			restore(n.Hosts[0])
			j.AwaitTraffic(n.Hosts[0], "eth0")
			j.Finish(j.Ranks)
		})
	}
}

func TestOnlyTheMajorityOutlivesAPartition(t *testing.T) {
	slow(t)
	for name, verdict := range map[string]string{
		"drop":  "drop",
		"reset": "meta l4proto tcp tcp flags & rst == 0 reject with tcp reset",
		"icmp":  "meta l4proto tcp reject",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			testenv.Program(t, "nft")
			n := netns.New(t, 3)
			n.Rail("eth0")
			j := Start(t, Options{Size: 3, Hosts: n.Hosts, Role: Role{Elastic: true, Pause: time.Millisecond}, Env: []string{"WEFT_PEER_TIMEOUT=3s"}})
			j.Advance(j.Ranks, 20)
			n.Hosts[0].Run("nft", "add table inet f; add chain inet f i { type filter hook input priority 0; }; add rule inet f i "+verdict+
				"; add chain inet f o { type filter hook output priority 0; }; add rule inet f o "+verdict)
			wantFailure(t, j, j.Except(0), 0, "host0", "unreachable")
			wantSurvivors(j, j.Except(0))
			j.Await(j.Ranks[:1], "giving up", func(r *Rank) bool {
				failures := r.Status().Failures
				return len(failures) == 2 && strings.Contains(failures[1].Text, "no majority")
			})
			j.Finish(j.Except(0))
		})
	}
}
