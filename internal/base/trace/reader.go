package trace

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/weftccl/weft/internal/base/human"
)

const (
	maxEvent  = 1 << 20 // bytes
	maxMicros = 1e15    // 31 years; a start plus a length still fits a Duration
)

// header is what a file says about its rank.
type header struct {
	path   string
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

// record is an event in Chrome's format.
type record struct {
	Name     string
	Ph       string
	Pid, Tid whole
	Ts, Dur  number
	Args     struct {
		Host, Comm, Detail string
		Origin             int64 `json:"origin_unix_ns,string"`
		Seq                whole
		Bytes              whole
		Peer               *whole
		PeerID             *whole `json:"peer_member"`
	}
}

// number and whole take what scripts make of a number: 8, 8.0 or "8".
type (
	number float64
	whole  int64
)

func (n *number) UnmarshalJSON(text []byte) error {
	f, err := strconv.ParseFloat(string(bytes.Trim(text, `"`)), 64)
	if err != nil || math.IsNaN(f) {
		return fmt.Errorf("found %.40s where a number belongs", human.Printable(string(text)))
	}
	*n = number(f)
	return nil
}

func (w *whole) UnmarshalJSON(text []byte) error {
	var n number
	if err := n.UnmarshalJSON(text); err != nil {
		return err
	}
	if f := float64(n); f != math.Trunc(f) || math.Abs(f) > 1<<53 {
		return fmt.Errorf("found %g where a whole number belongs", f)
	}
	*w = whole(n)
	return nil
}

func readFile(path string, visit func(*header, call)) (header, error) {
	f, err := os.Open(path)
	if err != nil {
		return header{}, err
	}
	defer f.Close()
	h, err := read(f, visit)
	if err != nil {
		return h, fmt.Errorf("%s: %w", path, err)
	}
	h.path = path
	return h, nil
}

// read passes each call in a rank's file to visit. A file may break off anywhere:
// the rank was killed as it wrote, or its host crashed, after which the part that
// never reached the disk reads as zeros.
func read(r io.Reader, visit func(*header, call)) (h header, err error) {
	limited := &io.LimitedReader{R: human.Decode(r), N: maxEvent}
	decoder := json.NewDecoder(limited)
	token, err := decoder.Token()
	if err == nil && token != json.Delim('[') {
		return h, errNotATrace
	}
	events := 0
	for ; err == nil && decoder.More(); events++ {
		limited.N = maxEvent
		var l record
		if err = decoder.Decode(&l); err == nil {
			err = h.add(&l, visit)
		}
	}
	if err == nil {
		token, err = decoder.Token()
		h.closed = token == json.Delim(']')
	}
	rest, _ := io.ReadAll(decoder.Buffered()) // it is in memory
	malformed := errors.As(err, new(*json.SyntaxError))
	switch {
	case malformed && string(bytes.TrimSpace(rest)) == "]": // the format allows a comma before the bracket
		h.closed = true
		return h, nil
	case h.closed && decoder.More():
		return h, errors.New("more follows the closing bracket; a file holds one rank's trace")
	case limited.N == 0:
		return h, fmt.Errorf("event %d is over the limit of %d MiB", events, maxEvent>>20)
	case err == nil, errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), slices.Contains(rest, 0):
		return h, nil
	}
	if malformed {
		err = fmt.Errorf("not valid JSON: %w; use the file as WEFT_TRACE wrote it", err)
	}
	return h, fmt.Errorf("event %d: %w", max(events, 1), err)
}

var errNotATrace = errors.New("not a trace that WEFT_TRACE wrote")

// add takes the first record as the header, and the others as calls.
func (h *header) add(l *record, visit func(*header, call)) error {
	if h.origin.IsZero() {
		if l.Ph != "M" || l.Args.Origin <= 0 || l.Pid < 0 || l.Pid > math.MaxInt32 {
			return errNotATrace
		}
		*h = header{rank: int(l.Pid), host: l.Args.Host, origin: time.Unix(0, l.Args.Origin)}
		return nil
	}
	comm, err := strconv.ParseUint(l.Args.Comm, 16, 64)
	if err != nil || l.Ph != "X" || min(l.Ts, l.Dur) < 0 || max(l.Ts, l.Dur) > maxMicros {
		return errors.New("not a call")
	}
	c := call{
		Event: Event{Comm: comm, Seq: uint64(l.Args.Seq), Name: l.Name, Detail: l.Args.Detail, Bytes: int(l.Args.Bytes), Peer: -1},
		track: int(l.Tid-1) & (maxTracks - 1),
	}
	if l.Args.Peer != nil {
		c.Peer = int(*l.Args.Peer)
	}
	if l.Args.PeerID != nil {
		c.SetPeerID(int(*l.Args.PeerID))
	}
	c.Start = h.origin.Add(fromMicros(l.Ts))
	c.End = c.Start.Add(fromMicros(l.Dur))
	visit(h, c)
	return nil
}

func fromMicros(us number) time.Duration { return time.Duration(math.Round(float64(us) * 1000)) }
