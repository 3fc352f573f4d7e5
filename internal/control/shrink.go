package control

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/agree"
	"github.com/weftccl/weft/internal/control/mesh"
	"github.com/weftccl/weft/internal/control/rendezvous"
)

// majorityGrace is how long a member that lacks a majority listens for better news.
const majorityGrace = 500 * time.Millisecond

// shrinker drives the agreement on who is left.
type shrinker struct {
	*member
	agreement         *agree.Machine
	watchPeers        func(peers ...int)
	shrinking, shrunk bool
}

func newShrinker(m *member, watch func(peers ...int)) *shrinker {
	send := func(to int, msg []byte) { m.send(to, append(m.message(kindAgree), msg...)) }
	return &shrinker{member: m, agreement: agree.New(m.rank, m.size, send), watchPeers: watch}
}

func (s *shrinker) receiveAgreement(peer int, msg []byte, r *wire.Reader) {
	if s.agreement.Receive(peer, msg) != nil {
		r.Reject()
	}
	s.agreement.Relay()
}

// checkUnused says why the group cannot have a successor now, if it cannot.
func (s *shrinker) checkUnused() error {
	switch {
	case s.shrunk:
		return errors.New("this communicator has been shrunk already, or grown; go on with the one that came of it")
	case s.shrinking:
		return errors.New("two calls to Shrink or Grow overlap")
	}
	return nil
}

// agree returns the survivors. See agree.Machine for growing.
func (s *shrinker) agree(ctx context.Context, exclude []int, growing bool) (survivors []int, err error) {
	if err := s.checkUnused(); err != nil {
		return nil, err
	}
	s.shrinking = true
	s.agreement.Growing = growing
	defer func() { s.shrinking = false }()
	for _, rank := range exclude {
		s.agreement.Drop(rank, agree.Listed)
	}
	return s.awaitDecision(ctx, growing)
}

// awaitDecision steps the agreement until it has an outcome.
func (s *shrinker) awaitDecision(ctx context.Context, growing bool) (survivors []int, err error) {
	var reminder rendezvous.Reminder
	decided := func() bool {
		survivors, err = s.step()
		return survivors != nil || err != nil
	}
	for began := time.Now(); !s.await(ctx, stallPeriod, decided); {
		waiting := "Shrink is waiting for " + human.Ranks(s.agreement.Awaited()) + s.asMembers(s.agreement.Awaited()) + ", or for ranks that are awaited there"
		switch waited := time.Since(began); {
		case ctx.Err() != nil:
			return nil, fmt.Errorf("%s: %w", waiting, context.Cause(ctx))
		case waited >= s.timeout:
			return nil, fmt.Errorf("%s: %w after %v (WEFT_TIMEOUT)", waiting, context.DeadlineExceeded, s.timeout)
		case reminder.Due(waited, s.timeout):
			s.log.Warn(waiting, "waited", waited.Round(time.Second))
		}
	}
	if errors.Is(err, agree.ErrNoMajority) {
		// Its new neighbours may have seen the unreachable ranks die.
		s.await(ctx, majorityGrace, func() bool { return decided() && !errors.Is(err, agree.ErrNoMajority) })
		if survivors == nil && err == nil {
			return s.awaitDecision(ctx, growing)
		}
	}
	s.shrunk = err == nil
	if s.shrunk && s.agreement.Grown() && !growing {
		return nil, errors.New("the others have gone on in a larger communicator, which this rank had given up")
	}
	return survivors, err
}

// step goes by how things stand now, so a rank that was silent and has come back
// stays in.
func (s *shrinker) step() (survivors []int, err error) {
	if s.closed {
		return nil, errs.ErrClosed
	}
	if s.exit.death != nil {
		s.giveUp(noLimit) // others may be in a call that waits for this rank
	}
	for peer, d := range s.gone {
		if d.goesOn {
			s.agreement.Drop(peer, agree.Unreachable)
		} else {
			s.agreement.Drop(peer, agree.Gone)
		}
	}
	for peer, state := range s.states {
		switch state {
		case mesh.Silent:
			s.agreement.Drop(peer, agree.Unreachable)
		case mesh.Dead:
			s.agreement.Drop(peer, agree.Gone)
		}
	}
	survivors, err = s.agreement.Step()
	if survivors == nil && err == nil {
		s.watchPeers(s.agreement.Neighbours()...)
	}
	return survivors, err
}
