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

// output copies the ranks' output in whole lines, so that ranks never mix in one.
type output struct {
	writing  sync.Mutex
	copiers  sync.WaitGroup
	pipes    []*os.File
	draining atomic.Bool
}

// pipe returns a file whose lines reach dst behind the prefix.
func (o *output) pipe(dst io.Writer, prefix string) (*os.File, error) {
	src, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	o.pipes = append(o.pipes, src)
	o.copiers.Go(func() {
		defer src.Close()
		o.copy(dst, src, prefix)
	})
	return w, nil
}

func (o *output) copy(dst io.Writer, src *os.File, prefix string) {
	var pending, out []byte
	chunk := make([]byte, 4096)
	for budget := drainBytes; budget > 0; {
		draining := o.draining.Load()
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
		o.write(dst, out)
		if err != nil {
			break
		}
	}
	if len(pending) > 0 {
		out, _ = prefixLines(out[:0], append(pending, '\n'), prefix)
		o.write(dst, out)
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

func (o *output) write(dst io.Writer, p []byte) {
	if len(p) == 0 {
		return
	}
	o.writing.Lock()
	defer o.writing.Unlock()
	_, _ = dst.Write(p) // output that cannot be shown must not stop the job
}

// finish waits until all that the ranks wrote is copied.
func (o *output) finish() {
	o.draining.Store(true)
	for _, p := range o.pipes {
		_ = p.SetReadDeadline(time.Now().Add(drainIdle)) // fails on those already done
	}
	o.copiers.Wait()
}
