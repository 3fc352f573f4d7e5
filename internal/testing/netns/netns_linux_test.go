package netns

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/testing/testrank"
)

const payload = 100_000

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"serve": serve, "fetch": testrank.WithParam(fetch)})
}

func serve() error {
	l, err := net.Listen("tcp", ":7000")
	if err != nil {
		return err
	}
	fmt.Println("listening")
	for {
		conn, err := l.Accept()
		if err != nil {
			return err
		}
		_, _ = conn.Write(make([]byte, payload))
		_ = conn.Close()
	}
}

func fetch(timeout time.Duration) error {
	conn, err := net.DialTimeout("tcp", "10.0.0.1:7000", timeout)
	if err == nil {
		_, err = io.ReadFull(conn, make([]byte, payload))
	}
	return err
}

func startServer(t *testing.T, h *Host) *Cmd {
	cmd := h.Exec(testrank.Argv(t, "serve")...)
	out, err := cmd.StdoutPipe()
	if err := errors.Join(err, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	if line, _ := bufio.NewReader(out).ReadString('\n'); line != "listening\n" {
		t.Fatalf("the server said %q", line)
	}
	return cmd
}

func TestHostsShareNoNamespaceAndLeaveNothing(t *testing.T) {
	var initProc string
	t.Run("hosts", func(t *testing.T) {
		hosts := New(t, 2).Hosts
		initProc = "/proc/" + hosts[0].pid
		for _, kind := range []string{"net", "pid", "ipc", "uts"} {
			link := "/proc/self/ns/" + kind
			own, _ := os.Readlink(link)
			first, second := hosts[0].Run("readlink", link), hosts[1].Run("readlink", link)
			if first == second || first == own+"\n" || first != hosts[0].Run("readlink", "/proc/1/ns/"+kind) {
				t.Errorf("the test is in %s, and the hosts in %s and %s", own, first, second)
			}
		}
		hosts[0].Run("sh", "-c", hosts[1].RemoteShell(), "ssh", "host1", `test "$(uname -n)" = host1`)
		hosts[0].Run("sh", "-c", "sleep 600 >/dev/null 2>&1 &")

		server := startServer(t, hosts[0])
		var status syscall.WaitStatus
		_ = server.Process.Signal(syscall.SIGSTOP)
		if _, err := syscall.Wait4(server.Process.Pid, &status, syscall.WUNTRACED, nil); err != nil || !status.Stopped() {
			t.Errorf("after SIGSTOP: status %#x, %v", status, err)
		}
		if states := hosts[0].Run("sh", "-c", "cat /proc/[0-9]*/stat; true"); !strings.Contains(states, "(netns.test) T") {
			t.Errorf("the host sees no stopped server:\n%s", states)
		}
	})
	// Process 1 is the last of its namespace to go.
	if _, err := os.Stat(initProc); initProc != "" && err == nil {
		t.Errorf("%s outlives its test", initProc)
	}
}

func TestTrafficFollowsTheRails(t *testing.T) {
	n := New(t, 2)
	first, _ := n.Rail("eth0").Shape(1000), n.Rail("eth1")
	server, client := n.Hosts[0], n.Hosts[1]
	startServer(t, server)
	reaches := func(timeout time.Duration) bool {
		return client.Exec(testrank.Argv(t, "fetch", testrank.Param(t, timeout))...).Run() == nil
	}

	if !reaches(time.Minute) {
		t.Fatal("eth0 does not reach the server")
	}
	if sent, _ := server.Bytes("eth0"); sent < payload {
		t.Errorf("eth0 sent %d bytes, want at least %d", sent, payload)
	}
	if sent, _ := server.Bytes("eth1"); sent >= payload {
		t.Errorf("eth1 sent %d bytes that were meant for eth0", sent)
	}
	first.Cut(server)
	if reaches(200 * time.Millisecond) {
		t.Error("a cut rail reaches the server")
	}
	first.Mend(server)
	if !reaches(time.Minute) {
		t.Error("a mended rail does not reach the server")
	}
}
