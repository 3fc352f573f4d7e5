package main

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
)

// A limit is the least that two ranks must do for an allreduce.
var limitNames = map[string]string{"shm": "limit: local add", "socket": "limit: raw TCP"}

// blockSize is as much as a limit handles at once.
const blockSize = 256 << 10

func (t *table) measureLimits(loop time.Duration) error {
	for _, c := range t.row("allreduce") {
		size := max(int(c.Size)&^3, 4)
		measure := localAdd
		if t.Transport == "socket" {
			measure = rawTCP
		}
		micros, err := measure(size, loop)
		if err != nil {
			return err
		}
		c.Limit = append(c.Limit, micros)
	}
	runtime.GC() // so that it does not run during the next timed program
	return nil
}

// timePair returns the microseconds a call while two threads each make calls.
func timePair(loop time.Duration, repeat func(side, calls int) error) (float64, error) {
	for calls := 1; ; calls *= 2 {
		var errs [2]error
		var wg sync.WaitGroup
		start := time.Now()
		for side := range errs {
			wg.Go(func() { errs[side] = repeat(side, calls) })
		}
		wg.Wait()
		// The first call is the warm-up.
		if took, err := time.Since(start), errors.Join(errs[:]...); err != nil || calls > 1 && took >= loop/2 {
			return took.Seconds() * 1e6 / float64(calls), err
		}
	}
}

// localAdd has each of two cores add two buffers of its own into a third, with
// cached or streamed stores, whichever is faster.
func localAdd(size int, loop time.Duration) (float64, error) {
	var buffers [2][3][]byte
	for side := range buffers {
		for i := range buffers[side] {
			buffers[side][i] = make([]byte, size+128) // padded, so that the sides share no cache line
			for at := 0; at < size; at += 4096 {
				buffers[side][i][at] = 0 // untouched pages would all be the kernel's one page of zeros
			}
		}
	}
	add := reduce.For(reduce.Float32, reduce.Sum)
	timeWith := func(stream bool) (float64, error) {
		return timePair(loop, func(side, calls int) error {
			b := buffers[side]
			srcs := make([]unsafe.Pointer, 2, 32) // the capacity keeps the sides off one cache line
			for range calls {
				for at := 0; at < size; at += blockSize {
					srcs[0], srcs[1] = unsafe.Pointer(&b[1][at]), unsafe.Pointer(&b[2][at])
					add.Fold(unsafe.Pointer(&b[0][at]), nil, srcs, min(blockSize, size-at), stream)
				}
			}
			return nil
		})
	}
	cached, err1 := timeWith(false)
	streamed, err2 := timeWith(true)
	return min(cached, streamed), errors.Join(err1, err2)
}

// rawTCP has two busy-polling threads send each other size bytes over
// loopback, from and to buffers that stay in the cache.
func rawTCP(size int, loop time.Duration) (float64, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	var conns [2]net.Conn
	if conns[0], err = net.Dial("tcp", listener.Addr().String()); err != nil {
		return 0, err
	}
	defer conns[0].Close()
	if conns[1], err = listener.Accept(); err != nil {
		return 0, err
	}
	defer conns[1].Close()
	var fds [2]int
	for side, conn := range conns {
		// A copy that Go's poller does not watch, which would slow every packet.
		raw, err := conn.(*net.TCPConn).SyscallConn()
		if err != nil {
			return 0, err
		}
		closed := raw.Control(func(fd uintptr) { fds[side], err = syscall.Dup(int(fd)) })
		if err := errors.Join(closed, err, conn.Close()); err != nil {
			return 0, err
		}
		defer syscall.Close(fds[side])
	}
	var buffers [2][2 * blockSize]byte
	return timePair(loop, func(side, calls int) (err error) {
		for ; calls > 0 && err == nil; calls-- {
			err = exchange(fds[side], buffers[side][:blockSize], buffers[side][blockSize:], size)
		}
		return err
	})
}

func exchange(fd int, out, in []byte, size int) error {
	for sent, received := 0, 0; sent < size || received < size; {
		var wrote, read int
		var writeErr, readErr error
		if sent < size {
			wrote, writeErr = syscall.Write(fd, out[:min(len(out), size-sent)])
		}
		if received < size {
			read, readErr = syscall.Read(fd, in[:min(len(in), size-received)])
		}
		if fatal(writeErr) || fatal(readErr) {
			return errors.Join(writeErr, readErr)
		}
		sent += max(wrote, 0)
		received += max(read, 0)
	}
	return nil
}

func fatal(err error) bool {
	return err != nil && !errors.Is(err, syscall.EAGAIN) && !errors.Is(err, syscall.EINTR)
}
