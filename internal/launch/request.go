package launch

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"time"
)

const (
	// maxValue bounds what a store or rank 0 can make this process allocate.
	maxValue = 1 << 20

	retryDelay = 100 * time.Millisecond
)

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

// converse runs do, and breaks the connection if the context ends first.
func converse(ctx context.Context, conn net.Conn, do func(net.Conn) error) error {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := do(conn)
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

// retry repeats try until it succeeds or the context ends.
func retry(ctx context.Context, try func() error) error {
	var last error
	for {
		err := try()
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w (last try: %w)", context.Cause(ctx), last)
		case <-time.After(retryDelay):
		}
	}
}
