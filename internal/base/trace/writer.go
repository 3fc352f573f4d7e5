// Package trace records each rank's calls in Chrome's trace event format, which
// Perfetto opens, and merges a job's traces to find the rank that the others
// wait for.
//
// A file is a JSON array with one event on each line. The format allows the
// closing bracket to be missing, so the trace of a killed rank still opens.
package trace

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"
)

const (
	// A killed rank loses at most the calls of its last flushDelay.
	flushDelay = 100 * time.Millisecond
	flushSize  = 64 << 10

	maxFileSize = 1 << 30
	maxText     = 1000
	maxTracks   = 256
)

// Event is one finished call.
type Event struct {
	Comm uint64 // the same on every rank of a communicator, and on no other
	Seq  uint64 // the collective's number; 0 for a point-to-point call

	Name   string // the function, such as AllReduce
	Detail string
	Bytes  int
	Peer   int // the other rank or the root; negative if there is none

	Start, End time.Time

	peerShift int // from Peer to its member's ID
}

// SetPeerID gives the member that Peer stands for. A trace's rows are members.
func (e *Event) SetPeerID(id int) { e.peerShift = id - e.Peer }

// Writer writes one rank's trace. It is safe for concurrent use.
type Writer struct {
	rank   int
	origin time.Time
	limit  int

	mu      sync.Mutex
	file    *os.File // nil once closed
	pending []byte
	size    int
	tracks  []time.Duration // when the last call on each ended
	timer   *time.Timer
	err     error
}

// Open starts DIR/rank-N.json. It never overwrites: a rank that joins again
// writes rank-N.2.json, and so on.
func Open(dir string, rank int, host string) (*Writer, error) {
	file, err := createFresh(dir, rank)
	if err != nil {
		return nil, fmt.Errorf("start a trace: %w", err)
	}
	w := &Writer{rank: rank, origin: time.Now(), limit: maxFileSize, file: file}
	w.pending = append([]byte("[\n"), processLine(rank, host, w.origin.UnixNano())...)
	w.flush()
	if w.err != nil {
		return nil, errors.Join(w.err, file.Close())
	}
	w.timer = time.AfterFunc(flushDelay, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.flush()
	})
	return w, nil
}

// Prepare makes the folder, if one is named, for a process that has no number yet.
func Prepare(dir string) error {
	if dir == "" {
		return nil
	}
	return os.MkdirAll(dir, 0o777)
}

func createFresh(dir string, rank int) (*os.File, error) {
	if err := Prepare(dir); err != nil {
		return nil, err
	}
	name := fmt.Sprintf("rank-%d.json", rank)
	for n := 2; ; n++ {
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if !errors.Is(err, fs.ErrExist) {
			return file, err
		}
		name = fmt.Sprintf("rank-%d.%d.json", rank, n)
	}
}

// processLine names a rank's row in the viewer. The times in a file count from
// its origin, because a viewer's doubles cannot hold nanoseconds since 1970.
func processLine(rank int, host string, origin int64) []byte {
	line := fmt.Appendf(nil, `{"name":"process_name","ph":"M","pid":%d,"args":{"name":`, rank)
	line = appendText(line, fmt.Sprintf("rank %d on %s", rank, host))
	line = appendText(append(line, `,"host":`...), host)
	return fmt.Appendf(line, `,"origin_unix_ns":"%d"}}`, origin)
}

// Record adds a call. If that fails the job goes on, and Close says why.
func (w *Writer) Record(e Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.file == nil || w.err != nil {
		return
	}
	if len(w.pending) == 0 {
		w.timer.Reset(flushDelay)
	}
	start := max(e.Start.Sub(w.origin), 0)
	took := max(e.End.Sub(e.Start), 0)
	w.pending = appendCall(w.pending, &e, w.rank, w.track(start, start+took), start, took)
	if len(w.pending) >= flushSize {
		w.flush()
	}
}

// track puts calls that overlap on separate rows; viewers drop them otherwise.
func (w *Writer) track(start, end time.Duration) int {
	for i, free := range w.tracks {
		if free <= start || i == maxTracks-1 {
			w.tracks[i] = end
			return i
		}
	}
	w.tracks = append(w.tracks, end)
	return len(w.tracks) - 1
}

// appendCall starts with the comma, so that a file cut off after any call needs
// only a bracket to be JSON.
func appendCall(b []byte, e *Event, rank, track int, start, took time.Duration) []byte {
	b = appendText(append(b, ",\n{\"name\":"...), e.Name)
	b = strconv.AppendInt(append(b, `,"ph":"X","pid":`...), int64(rank), 10)
	b = strconv.AppendInt(append(b, `,"tid":`...), int64(threadID(rank, track)), 10)
	b = appendMicros(append(b, `,"ts":`...), start)
	b = appendMicros(append(b, `,"dur":`...), took)
	b = strconv.AppendUint(append(b, `,"args":{"comm":"`...), e.Comm, 16)
	b = strconv.AppendUint(append(b, `","seq":`...), e.Seq, 10)
	b = strconv.AppendInt(append(b, `,"bytes":`...), int64(e.Bytes), 10)
	if e.Peer >= 0 {
		b = strconv.AppendInt(append(b, `,"peer":`...), int64(e.Peer), 10)
	}
	if e.peerShift != 0 {
		b = strconv.AppendInt(append(b, `,"peer_member":`...), int64(e.Peer+e.peerShift), 10)
	}
	if e.Detail != "" {
		b = appendText(append(b, `,"detail":`...), e.Detail)
	}
	return append(b, "}}"...)
}

// threadID is unique in the job and never 0, which viewers keep for the kernel.
func threadID(rank, track int) int { return rank*maxTracks + track + 1 }

func appendMicros(b []byte, d time.Duration) []byte {
	ns := d % 1000
	return append(strconv.AppendInt(b, int64(d/1000), 10), '.', byte('0'+ns/100), byte('0'+ns/10%10), byte('0'+ns%10))
}

func appendText(b []byte, s string) []byte {
	s = s[:min(len(s), maxText)]
	for _, c := range []byte(s) {
		if c < ' ' || c > '~' || c == '"' || c == '\\' {
			quoted, _ := json.Marshal(string([]byte(s))) // A copy, so that s does not escape.
			return append(b, quoted...)
		}
	}
	return append(append(append(b, '"'), s...), '"')
}

func (w *Writer) flush() {
	if w.file == nil || len(w.pending) == 0 {
		return
	}
	n, err := w.file.Write(w.pending)
	w.pending = w.pending[:0]
	w.size += n
	switch {
	case w.err != nil:
	case err != nil:
		w.err = fmt.Errorf("the trace is incomplete: %w", err)
	case w.size >= w.limit:
		w.err = fmt.Errorf("the trace %s stopped at its limit of %d MiB; trace a shorter run", w.file.Name(), w.limit>>20)
	}
}

// Close finishes the file. Its error says if any call was left out.
func (w *Writer) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.file != nil {
		w.timer.Stop()
		w.pending = append(w.pending, "\n]\n"...)
		w.flush()
		w.err = errors.Join(w.err, w.file.Close())
		w.file = nil
	}
	return w.err
}
