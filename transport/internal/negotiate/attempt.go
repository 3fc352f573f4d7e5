package negotiate

import (
	"context"
	"crypto/hkdf"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"sync"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/transport/internal/mux"
)

// cleanUpTimeout bounds each step that is still owed after a failure: telling
// the peer, and closing a connection that only this end made.
const cleanUpTimeout = 100 * time.Millisecond

// ErrNotApplicable is transport.ErrNotApplicable.
var ErrNotApplicable = errors.New("does not apply")

var errPeerFailed = errors.New("the peer could not connect")

// Attempt names a transport to try, and the parts of the link that are its own.
type Attempt[C Conn] struct {
	Transport string
	Side      io.ReadWriteCloser
	Key       [32]byte
	Fallback  func(context.Context) (C, error)
}

// result is how an attempt ended at one end. The order matters: both ends act
// on the higher of their two results.
type result byte

const (
	connected   result = iota
	interrupted        // by the peer's failure
	declined           // with ErrNotApplicable
	failed
	gaveUp // no other transport is to be tried
)

type outcome struct {
	Result  result
	Reason  string
	Setting bool // of that end's is the cause
}

// attempt runs one transport's Connect, and agrees with the peer on how it went.
func (l *Link[C]) attempt(ctx context.Context, id, name string, rest []candidate) (none C, _ result, _ error) {
	key, err := hkdf.Expand(sha256.New, l.Key[:], "weft transport "+id, len(l.Key))
	if err != nil {
		return none, gaveUp, err
	}
	// The peer's failure ends Connect, whether it waits on Side or on its context.
	trying, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	side := l.streams.Open("side" + id)
	keepSide := context.AfterFunc(trying, func() { side.Abort(context.Cause(trying)) })
	outcomes := watchOutcome(l.streams.Open("outcome"+id), interrupt)

	conn, localErr := l.Try(trying, Attempt[C]{name, side, [32]byte(key), l.fallback(id, rest)})
	mine := classify(ctx, localErr, context.Cause(trying))
	theirs, err := outcomes.swap(ctx, mine)
	if err == nil && mine.Result == connected && theirs.Result == connected && keepSide() {
		return conn, connected, nil
	}

	side.Abort(errors.New("the attempt to connect has failed"))
	if localErr == nil {
		closing, cancel := cleanUpContext(ctx)
		defer cancel()
		_ = conn.Close(closing) // the reason for discarding it is the error that matters
	}
	switch {
	case ctx.Err() != nil && !errors.Is(localErr, ctx.Err()):
		return none, gaveUp, errors.Join(localErr, ctx.Err())
	case ctx.Err() != nil, mine.Result == gaveUp:
		return none, gaveUp, localErr
	case err != nil:
		return none, gaveUp, err
	case max(mine.Result, theirs.Result) <= interrupted:
		return none, gaveUp, errors.New("the peer failed and gave no reason")
	case theirs.Result > mine.Result:
		err = fmt.Errorf("at %s: %s", l.Peer, clip(theirs.Reason))
		if theirs.Setting {
			err = fmt.Errorf("%w %w", errs.ErrPeerSetting, err)
		}
		if localErr != nil && !errors.Is(localErr, errPeerFailed) && !errors.Is(localErr, context.Canceled) {
			// The peer may only have been quicker to report what began here.
			err = fmt.Errorf("%w (here: %w)", err, localErr)
		}
		return none, theirs.Result, err
	default:
		return none, mine.Result, localErr
	}
}

// classify turns Connect's error into an outcome. cause is why its context ended, if it did.
func classify(ctx context.Context, err, cause error) outcome {
	switch {
	case err == nil:
		return outcome{Result: connected}
	case ctx.Err() != nil || errs.IsSetting(err) || errors.Is(err, syscall.EMFILE): // every transport needs descriptors
		return outcome{gaveUp, clip(err.Error()), errs.IsSetting(err)}
	case errors.Is(cause, errPeerFailed):
		return outcome{Result: interrupted}
	case errors.Is(err, ErrNotApplicable):
		return outcome{Result: declined, Reason: clip(err.Error())}
	default:
		return outcome{Result: failed, Reason: clip(err.Error())}
	}
}

// outcomeStream carries one outcome each way. An end that gives up waits for
// none, so none need be sent to it.
type outcomeStream struct {
	stream *mux.Stream
	theirs func() (outcome, error) // waits for it
}

// watchOutcome starts to read the peer's outcome, and interrupts if it is a failure.
func watchOutcome(stream *mux.Stream, interrupt context.CancelCauseFunc) outcomeStream {
	theirs := sync.OnceValues(func() (o outcome, err error) {
		err = wire.ReadJSON(stream, maxMessage, &o)
		if err == nil && o.Result > gaveUp {
			err = wire.ErrMalformed
		}
		switch {
		case err != nil:
			stream.Abort(err)
			interrupt(err)
		case o.Result == gaveUp:
			stream.Abort(errPeerFailed)
			fallthrough
		case o.Result != connected:
			interrupt(fmt.Errorf("%w: %s", errPeerFailed, clip(o.Reason)))
		}
		return o, err
	})
	go func() { _, _ = theirs() }()
	return outcomeStream{stream, theirs}
}

func (s outcomeStream) swap(ctx context.Context, mine outcome) (outcome, error) {
	if ctx.Err() != nil {
		var cancel context.CancelFunc
		ctx, cancel = cleanUpContext(ctx)
		defer cancel()
	}
	defer context.AfterFunc(ctx, func() { s.stream.Abort(ctx.Err()) })()
	sendErr := wire.WriteJSON(s.stream, mine)
	if mine.Result == gaveUp {
		s.stream.Abort(io.ErrClosedPipe)
	}
	// Even after a failed write: the peer may have said why it left.
	theirs, err := s.theirs()
	if err == nil && theirs.Result != gaveUp {
		err = sendErr
	}
	return theirs, err
}

func cleanUpContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
}
