package weft_test

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// sendLast has rank 0 send once more when its input ends, and then close.
func sendLast() error {
	ctx := context.Background()
	cfg, err := weft.ConfigFromEnv()
	if err != nil {
		return err
	}
	c, err := weft.Join(ctx, cfg)
	if err != nil {
		return err
	}
	x := []int32{0}
	if c.Rank() == 1 {
		err := cmp.Or(weft.Recv(ctx, c, x, 0), c.Barrier(ctx), weft.Recv(ctx, c, x, 0))
		fmt.Println("received", x[0], err)
		return errors.Join(err, c.Close())
	}
	fmt.Println("connected", cmp.Or(weft.Send(ctx, c, x, 1), c.Barrier(ctx)))
	_, _ = io.Copy(io.Discard, os.Stdin)
	fmt.Println("sent", weft.Send(ctx, c, []int32{7}, 1))
	fmt.Println("closed", c.Close())
	return nil
}

func TestCloseDeliversAFinishedSendOrSaysSo(t *testing.T) {
	if testing.Short() {
		t.Skip("waits out an outage")
	}
	for name, c := range map[string]struct {
		outage           time.Duration // 0: for good
		timeout          string
		closed, received string
	}{
		"a long outage": {11 * time.Second, "120s", "closed <nil>", "received 7 <nil>"},
		"a lost peer":   {0, "6s", "may not all have reached rank 1", "received 0 rank 0 on host0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			net := netns.New(t, 2)
			rail := net.Rail("eth0")
			var ranks [2]*netns.Cmd
			var log testenv.Log
			for rank, host := range net.Hosts {
				env := append(testrank.Env(rank, 2, net.Hosts[0].Addr("eth0"), 29500), "WEFT_PEER_TIMEOUT="+c.timeout)
				ranks[rank] = host.Exec(testrank.Argv(t, "send last", env...)...)
				ranks[rank].Stderr = &log
			}
			ranks[1].Stdout = &log
			input, inErr := ranks[0].StdinPipe()
			output, outErr := ranks[0].StdoutPipe()
			if err := errors.Join(inErr, outErr, ranks[0].Start(), ranks[1].Start()); err != nil {
				t.Fatal(err)
			}
			lines := bufio.NewScanner(output)
			expect := func(want string) {
				if !lines.Scan() || !strings.Contains(lines.Text(), want) {
					t.Fatalf("rank 0 said %q, want %q\n%s", lines.Text(), want, &log)
				}
			}
			expect("connected <nil>")
			rail.Cut()
			_ = input.Close()
			expect("sent <nil>")
			if c.outage > 0 {
				time.Sleep(c.outage)
				rail.Mend()
			}
			expect(c.closed)
			_, _ = ranks[0].Wait(), ranks[1].Wait()
			if !strings.Contains(log.String(), c.received) {
				t.Errorf("want %q in\n%s", c.received, &log)
			}
		})
	}
}
