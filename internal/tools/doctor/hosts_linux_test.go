package doctor

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/launch"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"doctor": func() error {
		job, err := launch.Detect(os.Getenv)
		if err != nil {
			return err
		}
		if r := CheckJob(context.Background(), job, os.Environ(), io.Discard); r != nil && problems(r) != nil {
			return errors.New(strings.Join(problems(r), "\n"))
		}
		return nil
	}})
}

// Ranks 1 and 3 of four share no control connection, so Join succeeds.
func TestTwoHostsThatCannotConnectAreAProblem(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for the peer timeout")
	}
	t.Parallel()
	net := netns.New(t, 4)
	net.Rail("eth0")
	net.Hosts[1].IP("route add unreachable " + net.Hosts[3].Addr("eth0"))
	net.Hosts[3].IP("route add unreachable " + net.Hosts[1].Addr("eth0"))
	rank := func(r int) *netns.Cmd {
		env := append(testrank.Env(r, 4, net.Hosts[0].Addr("eth0"), 29500), "WEFT_PEER_TIMEOUT=5s", "WEFT_MEASURE=0")
		return net.Hosts[r].Exec(testrank.Argv(t, "doctor", env...)...)
	}
	for r := 1; r < 4; r++ {
		if err := rank(r).Start(); err != nil {
			t.Fatal(err)
		}
	}
	out, err := rank(0).CombinedOutput()
	if err == nil || !strings.Contains(string(out), "check routes") || strings.Contains(string(out), "frozen") {
		t.Errorf("got %v: %s, want a problem that says to check routes", err, out)
	}
}
