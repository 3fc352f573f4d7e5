package launch

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/weftccl/weft/internal/host/secure"
)

// The requests of PyTorch's TCPStore that weft makes. Numbers are little-endian.
const (
	opValidate = 0
	opSet      = 1
	opGet      = 3
	opWait     = 6
	opPing     = 13

	storeMagic = 0x3C85F7CE
	pingNonce  = 0x74666577
)

// The agent's store is up before any worker, so a long silence is a wrong address.
const storeTimeout = 30 * time.Second

var errNotTCPStore = errors.New("that port is not a TCPStore: if no torchrun agent holds it, unset TORCHELASTIC_USE_AGENT_STORE")

// tcpStore is a client of the store that torchrun's agent keeps. Each request
// has its own connection, so nothing stays open and cancelling is closing.
type tcpStore struct{ addr string }

func (s tcpStore) Set(ctx context.Context, key string, value []byte) error {
	return s.request(ctx, func(conn net.Conn) error {
		// A set has no reply: the ping behind it shows that it was taken.
		return ping(conn, appendString(appendKey([]byte{opSet}, key), value))
	})
}

func (s tcpStore) Get(ctx context.Context, key string) (value []byte, err error) {
	err = s.request(ctx, func(conn net.Conn) error {
		wait := binary.LittleEndian.AppendUint64([]byte{opWait}, 1)
		if err := expect(conn, appendKey(wait, key), "\x00"); err != nil {
			return err
		}
		if _, err := conn.Write(appendKey([]byte{opGet}, key)); err != nil {
			return err
		}
		value, err = readString(conn)
		return err
	})
	return value, err
}

func (s tcpStore) request(ctx context.Context, do func(net.Conn) error) error {
	opening, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	var conn net.Conn
	err := secure.Retry(opening, poll, func() (done bool, err error) {
		conn, err = secure.Connect(opening, s.addr)
		return err == nil, err
	})
	if err == nil {
		defer conn.Close()
		err = secure.WithContext(opening, conn, func() error {
			return ping(conn, binary.LittleEndian.AppendUint32([]byte{opValidate}, storeMagic))
		})
	}
	if err == nil {
		err = secure.WithContext(ctx, conn, func() error { return do(conn) })
	}
	if err != nil {
		return fmt.Errorf("torchrun's store at MASTER_ADDR:MASTER_PORT=%s: %w", s.addr, err)
	}
	return nil
}

// ping sends the request with a ping behind it, and waits for the echo.
func ping(conn net.Conn, request []byte) error {
	nonce := binary.LittleEndian.AppendUint32(nil, pingNonce)
	return expect(conn, append(append(request, opPing), nonce...), string(nonce))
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
