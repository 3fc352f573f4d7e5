package main

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"syscall"
	"time"
)

// A limit is the least that an allreduce must do.
var limitNames = map[string]string{"shm": "limit: bare loop", "socket": "limit: raw TCP"}

// blockSize is as much as raw TCP handles at once.
const blockSize = 256 << 10

func (t *table) measureLimits(loop time.Duration) error {
	for _, c := range t.row("allreduce") {
		size := max(int(c.Size)&^3, 4)
		var micros float64
		var err error
		switch {
		case t.Transport == "shm" && t.Type == types[0] && !t.oversubscribed():
			micros, err = bareAllReduce(t.Ranks, size, t.Rewrite, loop)
		case t.Transport == "socket" && t.Ranks == 2:
			micros, err = rawTCP(size, loop)
		}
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
