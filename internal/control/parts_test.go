package control

import (
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/control/mesh"
)

// alone returns a member with no job or network, and what it has sent to each peer.
func alone(rank, size int) (*member, map[int][]byte) {
	sent := map[int][]byte{}
	m := newMember(0, rank, size, Config{Timeout: time.Minute, Log: slog.Default()}, new(sync.Mutex))
	m.host = func(int) string { return "host" }
	m.refusing = func(int) error { return nil }
	m.started = func() uint64 { return 0 }
	m.onEnd = func() {}
	m.transmit = func(peer int, msg []byte) error {
		sent[peer] = msg[len(m.message(0)):]
		return nil
	}
	return m, sent
}

func TestBarrierAlone(t *testing.T) {
	m, sent := alone(1, 3)
	b := &barrier{member: m, gathered: map[int][]byte{2: wire.Message{}.Int(2).Text("c")}}
	b.receivePayloads(0, kindResult, wire.Read(wire.Message{}.Bool(true).Int(0).Text("a")))
	got, err := b.Exchange(t.Context(), []byte("b"))
	if err != nil || string(got[0]) != "a" || string(sent[0]) != "\x01\x01b\x02\x01c" || string(sent[2]) != "\x01\x00\x01a" {
		t.Errorf("got %v, %v, and sent %v", got, err, sent)
	}
}

func TestAStallFindsAMismatchAndFloodsIt(t *testing.T) {
	first, fromFirst := alone(0, 2)
	second, fromSecond := alone(1, 2)
	asker, asked := newStalls(newReports(first), nil), newReports(second)
	asker.engine, asked.engine = &fakeEngine{calls: []string{"Reduce"}}, &fakeEngine{calls: []string{"Scatter"}}
	asker.Stalled(Stall{Seq: 1, Peers: []int{1}})
	asked.receiveQuery(0, wire.Read(fromFirst[1]))
	asker.receiveReport(1, wire.Read(fromSecond[0]))
	_ = second.receiveFailure(wire.Read(fromFirst[1]))
	want := errs.Mismatch(0, "Reduce", 1, "Scatter")
	if !reflect.DeepEqual(first.Err(), want) || !reflect.DeepEqual(second.Err(), want) {
		t.Errorf("got %v and %v", first.Err(), second.Err())
	}
}

func TestShrinkerAlone(t *testing.T) {
	m, _ := alone(0, 3)
	m.states = map[int]mesh.State{1: mesh.Dead, 2: mesh.Silent}
	s := newShrinker(m, func(...int) {})
	m.mu.Lock()
	if _, err := s.agree(t.Context(), nil, false); err == nil || !strings.Contains(err.Error(), "no majority") {
		t.Errorf("one of two went on: %v", err)
	}
	if survivors, err := s.agree(t.Context(), []int{2}, false); !slices.Equal(survivors, []int{0}) {
		t.Errorf("got %v, %v", survivors, err)
	}
}

func TestAStreamIsBounded(t *testing.T) {
	m, _ := alone(0, 2)
	newStreams(m).receiveChunk(1, wire.Read(make([]byte, 1+maxUnread+1)))
	if e, ok := errors.AsType[*errs.RankError](m.Err()); !ok || e.Rank != 1 {
		t.Errorf("got %v", m.Err())
	}
}
