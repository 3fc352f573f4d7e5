package trace

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"time"
)

const (
	maxLine   = 64 << 10
	maxMicros = 1e15 // 31 years; a start plus a length still fits a Duration
)

// header is what a file says about its rank.
type header struct {
	rank   int
	host   string
	origin time.Time
	closed bool // the rank finished the file
}

// call is an Event as a file holds it.
type call struct {
	Event
	track int
}

type line struct {
	Name     string
	Ph       string
	Pid, Tid int
	Ts, Dur  float64
	Args     struct {
		Host, Comm, Detail string
		Origin             int64 `json:"origin_unix_ns,string"`
		Seq                uint64
		Bytes              int
		Peer               *int
	}
}

// read passes each call in a rank's file to visit. A last line that is cut short
// is no error: the rank was killed as it wrote.
func read(r io.Reader, visit func(*header, call)) (header, error) {
	var h header
	var broken error
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, maxLine)
	lines.Split(linesBeforeZeros)
	number := 0
	for lines.Scan() {
		if number++; broken != nil {
			return h, broken
		}
		text := bytes.TrimSuffix(bytes.TrimSpace(lines.Bytes()), []byte(","))
		if len(text) == 0 || string(text) == "[" || string(text) == "]" {
			h.closed = h.closed || string(text) == "]"
		} else if err := h.parse(text, visit); err != nil {
			broken = fmt.Errorf("line %d: %w", number, err)
		}
	}
	if err := lines.Err(); err != nil {
		return h, fmt.Errorf("line %d: %w", number+1, err)
	}
	if h.origin.IsZero() && number > 1 {
		return h, errors.Join(errNotATrace, broken)
	}
	return h, nil
}

// linesBeforeZeros ends at a zero byte. After a host crashes, the part of a file
// that never reached the disk reads as zeros.
func linesBeforeZeros(data []byte, atEOF bool) (advance int, text []byte, err error) {
	if end := bytes.IndexAny(data, "\n\x00"); end >= 0 && data[end] == 0 {
		return len(data), data[:end], bufio.ErrFinalToken
	}
	return bufio.ScanLines(data, atEOF)
}

var errNotATrace = errors.New("not a trace that WEFT_TRACE wrote")

func (h *header) parse(text []byte, visit func(*header, call)) error {
	var l line
	if err := json.Unmarshal(text, &l); err != nil {
		return err
	}
	if h.origin.IsZero() {
		if l.Ph != "M" || l.Args.Origin <= 0 || l.Pid < 0 || l.Pid > math.MaxInt32 {
			return errNotATrace
		}
		h.rank, h.host, h.origin = l.Pid, l.Args.Host, time.Unix(0, l.Args.Origin)
		return nil
	}
	comm, err := strconv.ParseUint(l.Args.Comm, 16, 64)
	if err != nil || l.Ph != "X" || min(l.Ts, l.Dur) < 0 || max(l.Ts, l.Dur) > maxMicros {
		return errors.New("not a call")
	}
	c := call{
		Event: Event{Comm: comm, Seq: l.Args.Seq, Name: l.Name, Detail: l.Args.Detail, Bytes: l.Args.Bytes, Peer: -1},
		track: (l.Tid - 1) & (maxTracks - 1),
	}
	if l.Args.Peer != nil {
		c.Peer = *l.Args.Peer
	}
	c.Start = h.origin.Add(fromMicros(l.Ts))
	c.End = c.Start.Add(fromMicros(l.Dur))
	visit(h, c)
	return nil
}

func fromMicros(us float64) time.Duration { return time.Duration(math.Round(us * 1000)) }
