package mux

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
)

func pair(t *testing.T) (a, b *Mux) {
	x, y := net.Pipe()
	t.Cleanup(func() { _ = x.Close() })
	return New(x), New(y)
}

func TestAbortReleasesABlockedReadAndWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _ := pair(t)
		s := a.Open("s")
		results := make(chan error)
		for _, call := range []func([]byte) (int, error){s.Read, s.Write} {
			go func() {
				_, err := call(make([]byte, 1))
				results <- err
			}()
		}
		synctest.Wait()
		s.Abort(io.ErrNoProgress)
		for range 2 {
			if err := <-results; !errors.Is(err, io.ErrNoProgress) {
				t.Errorf("got %v", err)
			}
		}
	})
}

func TestWhatNobodyReadsIsBounded(t *testing.T) {
	for streams, size := range map[int]int{1: maxUnread + 1, maxUnopened + 1: 1} {
		a, b := pair(t)
		go func() {
			for i := range streams {
				_, _ = a.Open(fmt.Sprint(i)).Write(make([]byte, size))
			}
			_ = a.Open("wanted").Close()
		}()
		if _, err := io.ReadAll(b.Open("wanted")); err == nil || !strings.Contains(err.Error(), "too much") {
			t.Errorf("%d streams of %d bytes: got %v", streams, size, err)
		}
	}
}
