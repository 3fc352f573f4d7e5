package secure

import (
	"context"
	"fmt"
	"net"
	"time"
)

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// Backoff is a pause that doubles from Min to Max.
type Backoff struct{ Min, Max time.Duration }

// Pause returns min(Min * 2^n, Max).
func (b Backoff) Pause(n int) time.Duration { return min(b.Min<<min(n, 16), b.Max) }

// Retry calls try until it is done, and returns that call's error. If ctx ends
// first, the error wraps its cause and the last error that try gave.
func Retry(ctx context.Context, b Backoff, try func() (done bool, err error)) error {
	var last error
	for n := 0; ; n++ {
		done, err := try()
		if done {
			return err
		}
		if last == nil || ctx.Err() == nil { // a try that ctx cut short says less
			last = err
		}
		if !Sleep(ctx, b.Pause(n)) {
			break
		}
	}
	if last == nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("%w (last try: %w)", context.Cause(ctx), last)
}

// WithContext runs f, which uses conn. If ctx ends first, it fails conn's reads
// and writes from then on, and returns the cause.
func WithContext(ctx context.Context, conn net.Conn, f func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	err := f()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}
