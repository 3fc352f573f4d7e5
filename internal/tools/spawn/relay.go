package spawn

import (
	"bytes"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxLine is where a line with no end is broken.
	maxLine = 1 << 20
	// A rank's descendants can keep its pipes open for ever. Once the ranks
	// are gone, a pipe is dropped when it is idle or has given more than it can hold.
	drainIdle  = 200 * time.Millisecond
	drainBytes = 2 << 20
)

// relay copies the ranks' output in whole lines, so that ranks never mix in one.
type relay struct {
	writing  sync.Mutex
	copiers  sync.WaitGroup
	pipes    []*os.File
	draining atomic.Bool
}

// pipe returns a file whose lines reach dst behind the prefix.
func (r *relay) pipe(dst io.Writer, prefix string) (*os.File, error) {
	src, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	r.pipes = append(r.pipes, src)
	r.copiers.Go(func() {
		defer src.Close()
		r.copy(dst, src, prefix)
	})
	return w, nil
}

func (r *relay) copy(dst io.Writer, src *os.File, prefix string) {
	var pending, out []byte
	chunk := make([]byte, 4096)
	for budget := drainBytes; budget > 0; {
		draining := r.draining.Load()
		if draining {
			_ = src.SetReadDeadline(time.Now().Add(drainIdle))
		}
		n, err := src.Read(chunk)
		if draining {
			budget -= n
		}
		pending = append(pending, chunk[:n]...)
		switch {
		case err != nil || bytes.ContainsAny(chunk[:n], "\r\n"):
		case len(pending) >= maxLine:
			pending = append(pending, '\n')
		default:
			continue
		}
		out, pending = prefixLines(out[:0], pending, prefix)
		r.write(dst, out)
		if err != nil {
			break
		}
	}
	if len(pending) > 0 {
		out, _ = prefixLines(out[:0], append(pending, '\n'), prefix)
		r.write(dst, out)
	}
}

// prefixLines moves the whole lines of text to out. A carriage return ends a
// line too, so that progress bars stay live.
func prefixLines(out, text []byte, prefix string) (lines, rest []byte) {
	for {
		end := bytes.IndexAny(text, "\r\n") + 1
		if end == 0 {
			return out, text
		}
		if text[end-1] == '\r' && end < len(text) && text[end] == '\n' {
			end++
		}
		out = append(append(out, prefix...), text[:end]...)
		text = text[end:]
	}
}

func (r *relay) write(dst io.Writer, p []byte) {
	if len(p) == 0 {
		return
	}
	r.writing.Lock()
	defer r.writing.Unlock()
	_, _ = dst.Write(p) // output that cannot be shown must not stop the job
}

// finish waits until all that the ranks wrote is copied.
func (r *relay) finish() {
	r.draining.Store(true)
	for _, p := range r.pipes {
		_ = p.SetReadDeadline(time.Now().Add(drainIdle)) // fails on those already done
	}
	r.copiers.Wait()
}
