package spawn

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"slices"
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
	lines := bufio.NewScanner(&drainReader{src, &o.draining, drainBytes})
	lines.Buffer(nil, maxLine)
	lines.Split(scanLine)
	for lines.Scan() {
		o.write(dst, append([]byte(prefix), lines.Bytes()...))
	}
}

// scanLine splits off a line with its end, and adds one where it lacks. A carriage
// return ends a line too, so that progress bars stay live.
func scanLine(text []byte, atEOF bool) (advance int, line []byte, _ error) {
	end := bytes.IndexAny(text, "\r\n") + 1
	switch {
	case end > 0 && bytes.HasPrefix(text[end-1:], []byte("\r\n")):
		return end + 1, text[:end+1], nil
	case end > 0:
		return end, text[:end], nil
	case len(text) >= maxLine || atEOF && len(text) > 0:
		return len(text), append(slices.Clip(text), '\n'), nil
	}
	return 0, nil, nil
}

// drainReader reads a pipe, and applies drainIdle and drainBytes once the ranks are gone.
type drainReader struct {
	pipe     *os.File
	draining *atomic.Bool
	left     int
}

func (r *drainReader) Read(p []byte) (int, error) {
	if !r.draining.Load() {
		return r.pipe.Read(p)
	}
	if r.left <= 0 {
		return 0, io.EOF
	}
	_ = r.pipe.SetReadDeadline(time.Now().Add(drainIdle))
	n, err := r.pipe.Read(p)
	r.left -= n
	return n, err
}

func (o *output) write(dst io.Writer, p []byte) {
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
