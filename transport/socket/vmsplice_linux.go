package socket

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Pipes count against a limit of 64 MiB for each user, so there are few.
const (
	pipeSize = 512 << 10
	maxPipes = 16
)

// pipe passes references to the caller's pages on to a socket, which saves the
// sender's copy. The pages are in use until the peer has read them: see closeFlags.
type pipe struct {
	pool        *pipePool
	read, write int
	held        int  // bytes
	refused     bool // the kernel would not take this piece's pages
}

// pipePool gives out a pipe for one piece at a time. The zero value is ready.
type pipePool struct {
	mu       sync.Mutex
	idle     []*pipe
	made     int
	unusable bool
}

// get returns nil if the piece must be copied.
func (pp *pipePool) get() *pipe {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if pp.unusable {
		return nil
	}
	if n := len(pp.idle); n > 0 {
		p := pp.idle[n-1]
		pp.idle = pp.idle[:n-1]
		return p
	}
	var fds [2]int
	if pp.made >= maxPipes || unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return nil
	}
	p := &pipe{pool: pp, read: fds[0], write: fds[1]}
	if _, err := unix.FcntlInt(uintptr(p.write), unix.F_SETPIPE_SZ, pipeSize); err != nil {
		pp.made = maxPipes // the user's allowance is spent
		p.close()
		return nil
	}
	pp.made++
	return p
}

func (pp *pipePool) close() {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	for _, p := range pp.idle {
		p.close()
	}
	pp.idle = nil
}

func (p *pipe) close() {
	closeFD(p.read)
	closeFD(p.write)
}

func (p *pipe) release() {
	pp := p.pool
	pp.mu.Lock()
	defer pp.mu.Unlock()
	pp.unusable = pp.unusable || p.refused
	if p.held > 0 || pp.unusable {
		p.close()
		pp.made--
		return
	}
	pp.idle = append(pp.idle, p)
}

// splice is write for a piece that goes through a pipe.
func (o *outgoing) splice(fd int) (moved bool, err error) {
	p := o.pipe
	if len(o.head) > 0 {
		n, err := ioResult(sendFlags(fd, o.head, unix.MSG_MORE))
		o.head = o.head[n:]
		moved = n > 0
		if len(o.head) > 0 {
			return moved, err
		}
	}
	if p.held == 0 && !p.refused {
		pages := iovec(o.body)
		n, _, errno := unix.RawSyscall6(unix.SYS_VMSPLICE, uintptr(p.write), uintptr(unsafe.Pointer(&pages)), 1,
			unix.SPLICE_F_NONBLOCK, 0, 0)
		// Sandboxes lack the call, and device memory has no pages to splice.
		p.refused = errno != 0
		if !p.refused {
			p.held = int(n)
			o.body = o.body[n:]
		}
	}
	var n int
	if p.refused {
		n, err = send(fd, o.body)
		o.body = o.body[n:]
	} else {
		sent, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(p.read), 0, uintptr(fd), 0, uintptr(p.held),
			unix.SPLICE_F_NONBLOCK)
		n, err = ioResult(int(sent), errno)
		p.held -= n
	}
	return moved || n > 0, err
}
