//go:build linux

package gputest

import (
	"bytes"
	"cmp"
	"fmt"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/fakecuda"
	"github.com/weftccl/weft/internal/testing/testgpu"
)

func message(kind weft.Kind, peer, tag, count int) shape {
	return shape{Call: weft.Call{Kind: kind, Type: weft.TypeInt32, Root: peer, Tag: tag}, count: count}
}

// exchange passes messages both ways round the ring in one batch, with the receives first.
func exchange(counts ...int) body {
	return func(r *rank) error {
		next, previous := (r.Rank()+1)%r.Size(), (r.Rank()+r.Size()-1)%r.Size()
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

func messages(r *rank) error { return exchange(0, 1, short, 1<<18, 1<<18+1, 3*long)(r) }

func TestMessages(t *testing.T) {
	for _, path := range paths[1:3] {
		t.Run(path.name, func(t *testing.T) {
			testgpu.Use(t)
			job(t, 3, all(messages, took("staged")), path.option)
		})
	}
	t.Run("alone", func(t *testing.T) {
		testgpu.Use(t)
		job(t, 1, messages)
	})
	t.Run("processes", func(t *testing.T) {
		testgpu.Use(t)
		processes(t, 2, "messages")
	})
	t.Run("many at once", func(t *testing.T) {
		fakecuda.Install(t, fakecuda.Options{Queue: 16, MaxDelay: -1})
		job(t, 2, func(r *rank) error {
			var shapes []shape
			for range 20 {
				shapes = append(shapes, message(weft.KindRecv, 1-r.Rank(), 0, 2*middling+r.Rank()<<16), message(weft.KindSend, 1-r.Rank(), 0, 2*middling+(1-r.Rank())<<16))
			}
			return r.compare(r.layout(shapes...))
		})
	})
}

// A message that waits for its stream keeps its place among the others, and holds none up.
func TestMessagesKeepTheirOrder(t *testing.T) {
	testgpu.Use(t)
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
		if err == nil && !(bytes.Equal(got[1], first) && bytes.Equal(got[2], second)) {
			err = fmt.Errorf("the messages came as %d and %d", got[1][0], got[2][0])
		}
		return err
	})
}

func (r *rank) on() weft.Stream { return weft.CUDAStream(uintptr(r.stream)) }

// A receive that is open on one stream holds up no other.
func TestStreamsAreIndependent(t *testing.T) {
	testgpu.Use(t)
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

// Each stream's receive is answered only when the later ones have ended.
func TestManyStreamsReceiveAtOnce(t *testing.T) {
	testgpu.Use(t)
	job(t, 2, func(r *rank) (err error) {
		const streams, count = 6, 1 << 19
		buf := func() []byte { return weft.DeviceBuffer(r.gpu.Alloc(4*count), count, weft.TypeInt32) }
		var open [streams]*weft.Request
		for tag := 0; tag < streams && r.Rank() == 0; tag++ {
			open[tag] = r.Start(r.ctx, &weft.Call{Kind: weft.KindRecvTagged, Type: weft.TypeInt32, Root: 1, Tag: tag, Dst: buf(), Stream: r.onNewStream().on()})
		}
		err = r.Barrier(r.ctx)
		for tag := streams - 1; tag >= 0 && err == nil; tag-- {
			if r.Rank() == 1 {
				open[tag] = r.Start(r.ctx, &weft.Call{Kind: weft.KindSendTagged, Type: weft.TypeInt32, Tag: tag, Src: make([]byte, 4*count)})
			}
			err = open[tag].Wait()
		}
		return err
	}, timeout(10*time.Second))
}
