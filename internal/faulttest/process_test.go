package faulttest

import (
	"fmt"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/netns"
)

// How soon each fault is found is held exactly by the tests of internal/control,
// on a fake clock, and measured by the soak. Here the time is only bounded.

func TestKilledRanksAreNamedAndLeftBehind(t *testing.T) {
	slow(t)
	onEveryPath(t, func(t *testing.T, p path) {
		t.Parallel()
		j := Start(t, Options{Size: 5, RankEnv: p, Role: Role{Elastic: true}})
		j.Advance(j.Ranks, 20)
		j.Ranks[0].Signal(syscall.SIGKILL)
		wantFailure(t, j, j.Except(0), 0, "rank 0 on ", "process")
		j.Ranks[3].Signal(syscall.SIGKILL) // while the others shrink, or just after
		wantSurvivors(j, j.Except(0, 3))
		j.Finish(j.Except(0, 3))
	})
}

func TestAKillAmongWorkersIsNamedAndLeftBehind(t *testing.T) {
	slow(t)
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has workers")
	}
	t.Parallel()
	j := Start(t, Options{Size: 3, Role: Role{Elastic: true}, Env: append(withWorkers(2), "WEFT_TRANSPORT=socket")})
	j.Await(j.Ranks, "starting its workers", func(*Rank) bool { return hasWorkers(j) })
	j.Advance(j.Ranks, 20)
	j.Ranks[0].Signal(syscall.SIGKILL)
	wantFailure(t, j, j.Except(0), 0, "rank 0 on ", "process")
	wantSurvivors(j, j.Except(0))
	j.Finish(j.Except(0))
}

func TestSurvivorsThatExitAtOnceStillNameTheFirstToDie(t *testing.T) {
	slow(t)
	onEveryPath(t, func(t *testing.T, p path) {
		t.Parallel()
		j := Start(t, Options{Size: 6, RankEnv: p})
		j.Advance(j.Ranks, 10)
		j.Ranks[2].Signal(syscall.SIGKILL)
		wantFailure(t, j, j.Except(2), 2)
	})
}

func TestForkedChildHidesNoDeath(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("needs /proc")
	}
	j := Start(t, Options{Size: 3, Env: []string{"WEFT_TRANSPORT=socket", "WEFT_PEER_TIMEOUT=1h"}})
	j.Advance(j.Ranks, 10)
	j.Ranks[1].Tell(fork)
	j.Await(j.Ranks[1:2], "forking", func(r *Rank) bool { return r.Status().Commands == 1 })
	j.Ranks[1].Signal(syscall.SIGKILL)
	wantFailure(t, j, j.Except(1), 1, "pid")
}

func TestKillIsFoundWithoutSeeingTheProcess(t *testing.T) {
	slow(t)
	for _, size := range []int{2, 4} {
		for _, frozen := range []bool{false, true} { // a frozen rank has unread bytes
			t.Run(fmt.Sprint(size, frozen), func(t *testing.T) {
				t.Parallel()
				n := netns.New(t, size)
				n.Rail("eth0")
				j := Start(t, Options{Size: size, Hosts: n.Hosts, Role: Role{Elastic: true}, Env: []string{"WEFT_PEER_TIMEOUT=1h"}})
				j.Advance(j.Ranks, 10)
				if frozen {
					j.Ranks[0].Signal(syscall.SIGSTOP)
					time.Sleep(2 * time.Second) // its peers query it, and dial it again
				}
				j.Ranks[0].Signal(syscall.SIGKILL)
				wantFailure(t, j, j.Except(0), 0, "ended without closing")
				wantSurvivors(j, j.Except(0))
				j.Finish(j.Except(0))
			})
		}
	}
}

func TestFrozenRankIsNamedAndStaysOut(t *testing.T) {
	slow(t)
	onEveryPath(t, func(t *testing.T, p path) {
		t.Parallel()
		j := Start(t, Options{Size: 4, RankEnv: p, Role: Role{Elastic: true}, Env: []string{"WEFT_PEER_TIMEOUT=3s"}})
		j.Advance(j.Ranks, 10)
		j.Ranks[2].Signal(syscall.SIGSTOP)
		wantFailure(t, j, j.Except(2), 2, "frozen", "WEFT_PEER_TIMEOUT")
		wantSurvivors(j, j.Except(2))
		j.Ranks[2].Signal(syscall.SIGCONT)
		j.Await(j.Ranks[2:3], "learning that it is out", func(r *Rank) bool {
			failures := r.Status().Failures
			return len(failures) == 2 && failures[0].Rank == 2 && strings.Contains(failures[1].Text, "left out")
		})
		j.Finish(j.Except(2))
	})
}

func TestStoppingTheWholeJobRaisesNoAlarm(t *testing.T) {
	slow(t)
	t.Parallel()
	j := Start(t, Options{Size: 3, Env: []string{"WEFT_PEER_TIMEOUT=3s"}})
	j.Advance(j.Ranks, 10)
	for _, r := range j.Ranks {
		r.Signal(syscall.SIGSTOP)
	}
	time.Sleep(5 * time.Second) // past the peer timeout
	for _, r := range j.Ranks {
		r.Signal(syscall.SIGCONT)
		time.Sleep(100 * time.Millisecond) // so that each wakes to silent peers
	}
	j.Finish(j.Ranks)
}

func TestLateRankIsWarnedOfAndThenNamed(t *testing.T) {
	slow(t)
	t.Parallel()
	j := Start(t, Options{Size: 4, Env: []string{"WEFT_TIMEOUT=5s", "WEFT_PEER_TIMEOUT=3s"}})
	j.Advance(j.Ranks, 10)
	j.Ranks[2].Tell(idle)
	wantFailure(t, j, j.Except(2), 2, "late", "WEFT_TIMEOUT")
	if log := j.Ranks[0].Log() + j.Ranks[1].Log() + j.Ranks[3].Log(); !strings.Contains(log, "not yet reached by rank 2") {
		t.Errorf("no warning names rank 2\n%v", j)
	}
}

func TestAbortAndCancelReachThePeersThoughTheRankExits(t *testing.T) {
	slow(t)
	onEveryPath(t, func(t *testing.T, p path) {
		t.Parallel()
		for _, command := range []string{abort, cancelCall} {
			j := Start(t, Options{Size: 4, RankEnv: p})
			j.Advance(j.Ranks, 10)
			j.Ranks[1].Tell(command, "the loss is NaN")
			wantFailure(t, j, j.Except(1), 1, "the loss is NaN")
		}
	})
}
