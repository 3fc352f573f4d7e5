package launch

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

// A dialect has the opcodes of the requests that weft makes of PyTorch's TCPStore.
// Numbers are little-endian.
type dialect struct {
	greeting              string
	set, get, wait, count byte
}

// PyTorch 2.2 put a greeting first, and so moved every opcode up.
var dialects = []dialect{
	{greeting: "\x00\xce\xf7\x85\x3c", set: 1, get: 3, wait: 6, count: 7},
	{set: 0, get: 2, wait: 5, count: 6},
}

// The agent's store is up before any worker, so a long silence is a wrong address.
const storeTimeout = 30 * time.Second

var errNotTCPStore = errors.New("that port is not a TCPStore: if no torchrun agent holds it, unset TORCHELASTIC_USE_AGENT_STORE")

// tcpStore is a client of the store that torchrun's agent keeps. Each request
// has its own connection, so nothing stays open and cancelling is closing.
type tcpStore struct{ addr string }

func (s tcpStore) Set(ctx context.Context, key string, value []byte) error {
	return s.request(ctx, func(conn net.Conn, d dialect) error {
		// A set has no reply: the count behind it shows that it was taken.
		return d.confirm(conn, appendString(appendKey([]byte{d.set}, key), value), 1)
	})
}

func (s tcpStore) Get(ctx context.Context, key string) (value []byte, err error) {
	err = s.request(ctx, func(conn net.Conn, d dialect) error {
		wait := binary.LittleEndian.AppendUint64([]byte{d.wait}, 1)
		if err := expect(conn, appendKey(wait, key), "\x00"); err != nil {
			return err
		}
		if _, err := conn.Write(appendKey([]byte{d.get}, key)); err != nil {
			return err
		}
		value, err = readString(conn)
		return err
	})
	return value, err
}

func (s tcpStore) request(ctx context.Context, do func(net.Conn, dialect) error) error {
	conn, d, err := s.open(ctx)
	if err == nil {
		defer conn.Close()
		err = secure.WithContext(ctx, conn, func() error { return do(conn, d) })
	}
	if err != nil {
		return fmt.Errorf("torchrun's store at MASTER_ADDR:MASTER_PORT=%s: %w", s.addr, err)
	}
	return nil
}

// open connects in the first dialect that the store does not hang up on.
func (s tcpStore) open(ctx context.Context) (conn net.Conn, d dialect, err error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	for _, d = range dialects {
		err = secure.Retry(ctx, poll, func() (done bool, err error) {
			conn, err = secure.Connect(ctx, s.addr)
			return err == nil, err
		})
		if err != nil {
			break
		}
		// An old store reads the greeting and the next four bytes as a set and its
		// key's length. Four opcodes make that more than it can try to allocate.
		err = secure.WithContext(ctx, conn, func() error { return d.confirm(conn, []byte(d.greeting), 4) })
		if err == nil {
			break
		}
		_ = conn.Close()
		if ctx.Err() != nil || errors.Is(err, errNotTCPStore) {
			break
		}
	}
	return conn, d, err
}

// confirm sends the request, asks n times for the number of keys, and waits for the
// answers. Stores have had a ping only since PyTorch 2.5.
func (d dialect) confirm(conn net.Conn, request []byte, n int) error {
	if _, err := conn.Write(append(request, bytes.Repeat([]byte{d.count}, n)...)); err != nil {
		return err
	}
	for range n {
		var keys uint64
		if err := binary.Read(conn, binary.LittleEndian, &keys); err != nil {
			return err
		}
		if keys > math.MaxUint32 {
			return errNotTCPStore
		}
	}
	return nil
}

func expect(conn net.Conn, request []byte, want string) error {
	if _, err := conn.Write(request); err != nil {
		return err
	}
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); err != nil {
		return err
	}
	if string(got) != want {
		return errNotTCPStore
	}
	return nil
}

// appendKey keeps clear of PyTorch's own keys, which all begin with a slash.
func appendKey(p []byte, key string) []byte { return appendString(p, []byte("weft/"+key)) }

// appendString and readString follow the store's framing, which is not weft's.
func appendString(p, s []byte) []byte {
	return append(binary.LittleEndian.AppendUint64(p, uint64(len(s))), s...)
}

func readString(r io.Reader) ([]byte, error) {
	var n uint64
	if err := binary.Read(r, binary.LittleEndian, &n); err != nil {
		return nil, err
	}
	if n > maxValue {
		return nil, fmt.Errorf("a value of %d bytes is over the limit of %d", n, maxValue)
	}
	s := make([]byte, n)
	_, err := io.ReadFull(r, s)
	return s, err
}
