package netns

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"
)

const payload = 100_000

func TestMain(m *testing.M) {
	var err error
	switch listen, dial := os.Getenv("TESTNET_LISTEN"), os.Getenv("TESTNET_DIAL"); {
	case listen != "":
		err = serve(listen)
	case dial != "":
		err = fetch(dial)
	default:
		os.Exit(m.Run())
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func serve(addr string) error {
	l, err := net.Listen("tcp", addr)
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

func fetch(addr string) error {
	patience, err := time.ParseDuration(os.Getenv("TESTNET_PATIENCE"))
	if err != nil {
		return err
	}
	conn, err := net.DialTimeout("tcp", addr, patience)
	if err == nil {
		_, err = io.ReadFull(conn, make([]byte, payload))
	}
	return err
}

func TestTrafficFollowsTheRails(t *testing.T) {
	n := New(t, 2)
	first, _ := n.Rail("eth0").Shape(1000), n.Rail("eth1")
	server, client := n.Hosts[0], n.Hosts[1]
	cmd := server.Self("TESTNET_LISTEN=:7000")
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	if line, _ := bufio.NewReader(out).ReadString('\n'); line != "listening\n" {
		t.Fatalf("the server said %q", line)
	}
	reaches := func(patience string) bool {
		return client.Self("TESTNET_DIAL="+server.Addr("eth0")+":7000", "TESTNET_PATIENCE="+patience).Run() == nil
	}

	if !reaches("30s") {
		t.Fatal("eth0 does not reach the server")
	}
	if sent, _ := server.Bytes("eth0"); sent < payload {
		t.Errorf("eth0 sent %d bytes, want at least %d", sent, payload)
	}
	if sent, _ := server.Bytes("eth1"); sent >= payload {
		t.Errorf("eth1 sent %d bytes that were meant for eth0", sent)
	}
	first.Cut(server)
	if reaches("200ms") {
		t.Error("a cut rail reaches the server")
	}
	first.Mend(server)
	if !reaches("30s") {
		t.Error("a mended rail does not reach the server")
	}
}
