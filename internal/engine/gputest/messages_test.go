//go:build linux

package gputest

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/fakecuda"
)

func message(kind weft.Kind, peer, tag, count int) shape {
	return shape{Call: weft.Call{Kind: kind, Type: weft.TypeInt32, Root: peer, Tag: tag}, count: count}
}

// exchange passes messages both ways round the ring in one batch, with the receives first.
func exchange(counts ...int) body {
	return func(r *rank) error {
		next, previous := r.neighbours()
		for _, count := range counts {
			if err := r.compare(r.layout(
				message(weft.KindRecvTagged, weft.AnyRank, 7, count/2), message(weft.KindRecv, previous, 0, count), message(weft.KindRecv, previous, 0, 3),
				message(weft.KindSend, next, 0, count), message(weft.KindSend, next, 0, 3), message(weft.KindSendTagged, previous, 7, count/2),
			)); err != nil {
				return err
			}
		}
		return nil
	}
}

func messages(r *rank) error { return exchange(0, 1, short, 1<<18, 1<<18+1, 2*long)(r) }

func TestMessages(t *testing.T) {
	t.Run("in a ring", func(t *testing.T) {
		standIn(t, fakecuda.Options{})
		job(t, 3, all(messages, took("staged")))
	})
	t.Run("many at once", func(t *testing.T) {
		standIn(t, fakecuda.Options{Queue: 16, MaxDelay: -1})
		job(t, 2, func(r *rank) error {
			var shapes []shape
			for range 20 {
				shapes = append(shapes, message(weft.KindRecv, 1-r.Rank(), 0, middling/2+r.Rank()<<16), message(weft.KindSend, 1-r.Rank(), 0, middling/2+(1-r.Rank())<<16))
			}
			return r.compare(r.layout(shapes...))
		})
	})
}

// A message that waits for its stream keeps its place among the others, and holds none up.
func TestMessagesKeepTheirOrder(t *testing.T) {
	standIn(t, fakecuda.Options{})
	job(t, 2, func(r *rank) error {
		first, second := bytes.Repeat([]byte{1}, 100), bytes.Repeat([]byte{2}, 100)
		if r.Rank() == 0 {
			at := r.gpu.Alloc(len(first))
			r.gpu.Upload(at, first)
			send := weft.Call{Kind: weft.KindSend, Type: weft.TypeUint8, Root: 1, Src: weft.DeviceBuffer(at, len(first), weft.TypeUint8), Stream: r.on()}
			err := cmp.Or(r.Do(r.ctx, &send), r.gpu.Synchronize(r.stream)) // the first call sets up, for which it may wait
			release := r.gpu.Stall(r.stream)
			sent := r.Start(r.ctx, &send)
			err = cmp.Or(err, weft.Send(r.ctx, r.Comm, second, 1), r.Barrier(r.ctx))
			release()
			return cmp.Or(err, sent.Wait())
		}
		got := [3][]byte{make([]byte, 100), make([]byte, 100), make([]byte, 100)}
		err := weft.Recv(r.ctx, r.Comm, got[0], 0)
		held := weft.StartRecv(r.ctx, r.Comm, got[1], 0)
		err = cmp.Or(err, weft.Recv(r.ctx, r.Comm, got[2], 0), r.Barrier(r.ctx), held.Wait())
		if err == nil && (!bytes.Equal(got[1], first) || !bytes.Equal(got[2], second)) {
			err = fmt.Errorf("the messages came as %d and %d", got[1][0], got[2][0])
		}
		return err
	})
}

func (r *rank) on() weft.Stream { return weft.CUDAStream(uintptr(r.stream)) }

// A receive that is open on one stream holds up no other.
func TestStreamsAreIndependent(t *testing.T) {
	standIn(t, fakecuda.Options{})
	job(t, 2, func(r *rank) error {
		if err := exchange(short)(r); err != nil {
			return err
		}
		var status weft.Status
		buf, other := weft.DeviceBuffer(r.gpu.Alloc(4*long), long, weft.TypeInt32), r.gpu.NewStream()
		call := weft.Call{Kind: weft.KindRecvTagged, Type: weft.TypeInt32, Root: weft.AnyRank, Tag: 99, Dst: buf, Src: buf, Status: &status, Stream: weft.CUDAStream(uintptr(other))}
		var open *weft.Request
		if r.Rank() == 0 {
			open = r.Start(r.ctx, &call)
		}
		if err := exchange(long)(r); err != nil {
			return err
		}
		if r.Rank() == 1 {
			call.Kind, call.Root = weft.KindSendTagged, 0
			return r.Start(r.ctx, &call).Wait()
		}
		if err := open.Wait(); err != nil || status != (weft.Status{Rank: 1, Tag: 99, Count: long}) || open.Status() != status || !r.gpu.Idle(other, time.Minute) {
			return cmp.Or(err, fmt.Errorf("the status is %+v and %+v, or the stream is not idle", status, open.Status()))
		}
		return nil
	})
}

// Six streams' receives end in any order. Those of more take turns at the same memory.
func TestManyStreamsReceiveAtOnce(t *testing.T) {
	standIn(t, fakecuda.Options{})
	job(t, 2, func(r *rank) (err error) {
		for _, streams := range []int{6, 8} {
			trials := make([]*trial, streams)
			for tag := range trials {
				own := r.onNewStream()
				trials[tag] = own.trial(own.layout(message([]weft.Kind{weft.KindRecvTagged, weft.KindSendTagged}[r.Rank()], 1-r.Rank(), tag, 1<<19)))
				err = cmp.Or(err, trials[tag].runOnHost())
			}
			if r.Rank() == 0 {
				for _, trial := range trials {
					err = cmp.Or(err, trial.enqueue())
				}
				for _, trial := range trials {
					err = cmp.Or(err, trial.check(trial.result()))
				}
				continue
			}
			var sends []*weft.Request
			for _, trial := range slices.Backward(trials) {
				sends = append(sends, r.StartBatch(r.ctx, trial.layout(&arena{memory: trial.input})))
				if streams == 6 {
					err = cmp.Or(err, sends[len(sends)-1].Wait())
				}
			}
			for _, send := range sends {
				err = cmp.Or(err, send.Wait())
			}
		}
		return err
	}, timeout(20*time.Second))
}

// oneForwardOneBackward is a pipeline's step: rank 0 batches a send with the receive of its answer,
// which rank 1 sends only once it has the whole message.
func oneForwardOneBackward(r *rank) error {
	switch r.Rank() {
	case 0:
		return r.compare(r.layout(message(weft.KindRecv, 1, 0, 3*long), message(weft.KindSend, 1, 0, 3*long)))
	case 1:
		forward := r.trial(r.layout(message(weft.KindRecv, 0, 0, 3*long)))
		backward := r.onNewStream().trial(r.layout(message(weft.KindSend, 0, 0, 3*long)))
		err := cmp.Or(forward.runOnHost(), backward.runOnHost())
		for _, trial := range []*trial{forward, backward} {
			err = cmp.Or(err, trial.enqueue(), trial.check(trial.result()))
		}
		return err
	}
	return nil
}

func TestTheMessagesOfABatchAreIndependent(t *testing.T) {
	standIn(t, fakecuda.Options{})
	job(t, 2, oneForwardOneBackward, timeout(20*time.Second))
}

func TestMessagesAreRefusedIfTheirKernelFails(t *testing.T) {
	standIn(t, fakecuda.Options{IdleListed: true})
	job(t, 2, func(r *rank) error {
		send := r.trial(r.layout(message(weft.KindSend, 1-r.Rank(), 0, short)))
		return cmp.Or(wantError[*weft.ArgumentError](send.enqueue(), "copies wrongly"), one(sum(short))(r))
	})
}
