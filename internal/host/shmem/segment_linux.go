package shmem

import (
	"errors"
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"github.com/weftccl/weft/internal/host/cgroup"
)

// Create makes a zeroed segment.
func Create(size int) (*Segment, error) {
	s, err := create(size)
	if err != nil {
		return nil, fmt.Errorf("make %d bytes of shared memory: %w", size, withRemedy(err))
	}
	return s, nil
}

func create(size int) (*Segment, error) {
	var machine unix.Sysinfo_t
	if size <= 0 {
		return nil, errors.New("the size must be positive")
	}
	if unix.Sysinfo(&machine) == nil && uint64(size)/uint64(max(machine.Unit, 1)) > uint64(machine.Totalram) { //nolint:unconvert // 32 bits on some machines
		return nil, errors.New("that is more than this host has")
	}
	fd, err := unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	err = Reserve(fd, 0, int64(size))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return adopt(fd, size)
}

// MaxFileSize returns the limit on a segment's file. Past it, the kernel raises
// SIGXFSZ, which ends a C program.
func MaxFileSize() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) != nil {
		return math.MaxInt64
	}
	return int64(min(limit.Cur, math.MaxInt64))
}

// Reserve backs part of a segment's file with memory now, so that a shortage is an
// error here, and not a bus error or a kill later.
func Reserve(fd int, offset, bytes int64) error {
	const step = 4 << 20 // a signal undoes the whole of an unfinished call
	if offset > MaxFileSize()-bytes {
		return unix.EFBIG
	}
	for done := int64(0); done < bytes; {
		err := cgroup.Own().CheckMemory(int(bytes - done)) // at each step, since other ranks reserve too
		if err == nil {
			err = unix.Fallocate(fd, 0, offset+done, min(step, bytes-done))
		}
		switch {
		case err == nil:
			done += step
		case !errors.Is(err, unix.EINTR):
			return errors.Join(err, Release(fd, offset, bytes))
		}
	}
	return nil
}

// Release undoes Reserve.
func Release(fd int, offset, bytes int64) error {
	return unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, bytes)
}

// adopt maps the start of a file, which may be a peer's. It takes over fd.
func adopt(fd, size int) (*Segment, error) {
	s := &Segment{fd: fd}
	if err := s.mapFile(size); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Segment) mapFile(size int) error {
	seals, err := unix.FcntlInt(uintptr(s.fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return errors.New("the file is not sealed against shrinking")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(s.fd, &stat); err != nil {
		return fmt.Errorf("fstat: %w", err)
	}
	if stat.Size < int64(size) {
		return fmt.Errorf("the segment holds only %d bytes", stat.Size)
	}
	if s.mapping, err = unix.Mmap(s.fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return fmt.Errorf("mmap: %w", err)
	}
	s.Mem = s.mapping
	// Forked data loaders have no use for it. A sandbox may refuse the advice.
	_ = unix.Madvise(s.mapping, unix.MADV_DONTFORK)
	return nil
}

// withRemedy adds what to do about a limit that was reached.
func withRemedy(err error) error {
	switch {
	case errors.Is(err, unix.EMFILE):
		return fmt.Errorf("%w; raise the limit on open files (ulimit -n)", err)
	case errors.Is(err, unix.EFBIG):
		return fmt.Errorf("%w; raise the limit on file size (ulimit -f)", err)
	case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.ENOSPC):
		return fmt.Errorf("%w; free some memory, or raise the job's memory limit", err)
	}
	return err
}
