// Package unixsock is a whole weft transport, over Unix sockets. It uses only
// public packages, and weft's tests build it as a module of its own.
package unixsock

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/transport"
)

func init() { transport.Register(Transport{}) }

// Transport holds no state, so it is its own endpoint.
type Transport struct{}

func (Transport) Name() string { return "unixsock" }

func (t Transport) Open(context.Context, transport.Env) (transport.Endpoint, error) { return t, nil }

func (Transport) Devices() []transport.Device {
	return []transport.Device{{Name: "unix", GBs: 2, Assumed: true, PathGBs: 2, Near: true, Used: true, Reason: "always there"}}
}

func (Transport) Close() error { return nil }

func (Transport) Connect(ctx context.Context, link transport.Link) (transport.Conn, error) {
	if !link.SameHost {
		return nil, fmt.Errorf("%w between hosts", transport.ErrNotApplicable)
	}
	meet := dial
	if link.First {
		meet = accept
	}
	socket, err := meet(ctx, link.Side)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	if err := link.Prove(ctx, socket); err != nil {
		return nil, err
	}
	file, err := socket.File()
	if err != nil {
		return nil, err
	}
	c := &conn{file: file, fd: int(file.Fd()), peer: link.Peer}
	return c, unix.SetNonblock(c.fd, true)
}

func accept(ctx context.Context, side io.ReadWriter) (*net.UnixConn, error) {
	dir, err := os.MkdirTemp("", "unixsock")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "s")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	if err := json.NewEncoder(side).Encode(path); err != nil {
		return nil, err
	}
	return listener.AcceptUnix()
}

func dial(ctx context.Context, side io.ReadWriter) (*net.UnixConn, error) {
	var path string
	if err := json.NewDecoder(io.LimitReader(side, 1024)).Decode(&path); err != nil {
		return nil, err
	}
	return new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: path})
}
