// Package shmem shares memory between the processes of one job on one host.
//
// A segment is a memfd, so the size of /dev/shm does not matter and a crash
// leaves nothing behind. Its descriptor travels over an abstract Unix socket,
// and only to a process that proves a key. Abstract sockets belong to a network
// namespace, so two containers share memory only if they share that.
//
// It works on Linux alone; elsewhere every constructor returns an error.
package shmem

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Transport is the name of the transport that moves messages through segments.
const Transport = "shm"

// Segment is shared memory, mapped for reading and writing. Its pages are
// reserved and its file cannot shrink, so using Mem never raises a bus error.
type Segment struct {
	Mem []byte

	mapping []byte
	fd      int
}

// FD returns the segment's file, which may grow. It is the segment's to close.
func (s *Segment) FD() int { return s.fd }

// CloseFile gives up the descriptor and keeps the mapping.
func (s *Segment) CloseFile() error { return closeOnce(&s.fd) }

// Close unmaps the segment. The memory lives until every process has done so.
func (s *Segment) Close() error {
	var err error
	if s.mapping != nil {
		err = unix.Munmap(s.mapping)
		s.Mem, s.mapping = nil, nil
	}
	return errors.Join(err, s.CloseFile())
}

func closeOnce(fd *int) error {
	if *fd < 0 {
		return nil
	}
	err := unix.Close(*fd)
	*fd = -1
	return err
}
