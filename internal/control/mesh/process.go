package mesh

import (
	"bytes"
	"context"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/weftccl/weft/internal/base/wire"
)

// process identifies a process to others that share its kernel and its view of
// process ids. Where there is no /proc, it is zero.
type process struct {
	world string // boot id and pid namespace
	pid   int
	birth string // start time, which tells it from a later holder of pid
}

var thisProcess = sync.OnceValue(func() process {
	boot, err1 := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, err2 := os.Readlink("/proc/self/ns/pid")
	self, err3 := os.Readlink("/proc/self") // another number, if /proc is another namespace's
	pid := os.Getpid()
	birth, ok := birthOf(pid)
	if err1 != nil || err2 != nil || err3 != nil || !ok || self != strconv.Itoa(pid) {
		return process{}
	}
	return process{world: string(boot) + namespace, pid: pid, birth: birth}
})

func (p process) encode() []byte { return wire.Message{}.Text(p.world).Int(p.pid).Text(p.birth) }

// decodeProcess returns the zero process unless b names another process that
// this one can see running.
func decodeProcess(b []byte) process {
	r := wire.Read(b)
	p := process{world: r.Text(), pid: r.Below(1 << 31), birth: r.Text()}
	own := thisProcess()
	if r.Err() != nil || p.world != own.world || p.pid == own.pid || !p.running() {
		return process{}
	}
	p.world = ""
	return p
}

func (p process) visible() bool { return p.pid != 0 }

func (p process) running() bool {
	if !p.visible() {
		return false
	}
	birth, ok := birthOf(p.pid)
	return ok && birth == p.birth
}

// ended is not the opposite of running: /proc may be unreadable for a while.
func (p process) ended() bool {
	stat, err := os.ReadFile(statPath(p.pid))
	birth, ok := parseStat(stat)
	return os.IsNotExist(err) || err == nil && (!ok || birth != p.birth)
}

// wait returns true once the process has ended, and false once ctx has.
func (p process) wait(ctx context.Context) bool {
	if p.waitOnDescriptor(ctx) {
		return ctx.Err() == nil
	}
	for !p.ended() && Sleep(ctx, 250*time.Millisecond) {
	}
	return ctx.Err() == nil
}

func statPath(pid int) string { return "/proc/" + strconv.Itoa(pid) + "/stat" }

func birthOf(pid int) (birth string, ok bool) {
	stat, _ := os.ReadFile(statPath(pid))
	return parseStat(stat)
}

// parseStat returns a live process's start time.
func parseStat(stat []byte) (birth string, ok bool) {
	// Counted from after the command name, which may hold anything.
	const state, threads, startTime = 0, 17, 19
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= startTime || fields[state] == "Z" && fields[threads] == "1" {
		return "", false
	}
	return strings.Clone(fields[startTime]), true
}
