package mesh

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/weftccl/weft/internal/base/wire"
	"github.com/weftccl/weft/internal/host/bootid"
)

// process identifies a process to others that share its kernel and its view of
// process ids. Where there is no /proc, it is zero.
type process struct {
	namespace string // a digest of the boot id and pid namespace
	pid       int
	startTime string // tells it from a later holder of pid
}

var thisProcess = sync.OnceValue(func() process {
	boot := bootid.Read()
	namespace, err1 := os.Readlink("/proc/self/ns/pid")
	self, err2 := os.Readlink("/proc/self") // another number, if /proc is another namespace's
	startTime, err3 := startTimeOf(os.Getpid())
	if boot == "" || cmp.Or(err1, err2, err3) != nil || self != strconv.Itoa(os.Getpid()) {
		return process{}
	}
	digest := sha256.Sum256([]byte(boot + namespace))
	return process{namespace: string(digest[:12]), pid: os.Getpid(), startTime: startTime}
})

// ThisProcess returns this rank's Peer.Process.
func ThisProcess() []byte { return thisProcess().encode() }

// visibleProcesses returns the other processes of the job that this one sees running.
func visibleProcesses(table *Table) map[int]process {
	visible := map[int]process{}
	for rank := range table.Len() {
		if p := decodeProcess(table.entry(rank).process); p.pid != 0 {
			visible[rank] = p
		}
	}
	return visible
}

func (p process) encode() []byte {
	return wire.Message{}.Text(p.namespace).Int(p.pid).Text(p.startTime)
}

// decodeProcess returns the zero process unless b names another process that
// this one can see running.
func decodeProcess(b []byte) process {
	r := wire.Read(b)
	p := process{namespace: r.Text(), pid: r.Below(1 << 31), startTime: r.Text()}
	own := thisProcess()
	if r.Err() != nil || p.namespace != own.namespace || p.pid == own.pid || !p.running() {
		return process{}
	}
	return p
}

func (p process) running() bool { return p.pid != 0 && p.check() == nil }

// ended is not the opposite of running: /proc may be unreadable for a while.
func (p process) ended() bool { return p.pid != 0 && errors.Is(p.check(), fs.ErrNotExist) }

func (p process) check() error {
	startTime, err := startTimeOf(p.pid)
	if err == nil && startTime != p.startTime {
		return fs.ErrNotExist
	}
	return err
}

// startTimeOf fails with fs.ErrNotExist for a process that has exited, reaped or not.
func startTimeOf(pid int) (string, error) {
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	if err != nil {
		return "", err
	}
	// Counted from after the command name, which may hold anything.
	const state, threads, startTime = 0, 17, 19
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= startTime || fields[state] == "Z" && fields[threads] == "1" {
		return "", fs.ErrNotExist
	}
	return strings.Clone(fields[startTime]), nil
}
