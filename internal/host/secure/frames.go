package secure

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"sync"
)

// A frame's header is its body's length, that length inverted, and its body's CRC-32.
const headerSize = 2 + 2 + crc32.Size

var errChecksum = errors.New("a frame fails its checksum")

// frames is the socket as crypto/tls sees it. Each write travels in a frame with a
// checksum, because TLS acts on the lengths in its record headers and first messages
// before it can authenticate them: a damaged one would leave both ends waiting.
// Frames also keep TLS from reading ahead.
type frames struct {
	socket
	socketFailed bool // in the latest read, or write of the handshake

	// A read that meets its deadline can go on from here.
	header     [headerSize]byte
	body       []byte
	haveHeader int
	haveBody   int
	unread     []byte // of a body that has been checked

	// After the handshake, writes wait here for Conn, which chooses whether to block.
	queueing bool
	mu       sync.Mutex // a read that fails writes an alert
	queued   []byte
}

func (f *frames) Read(p []byte) (int, error) {
	if len(f.unread) == 0 {
		if err := f.readFrame(); err != nil {
			return 0, err
		}
	}
	n := copy(p, f.unread)
	f.unread = f.unread[n:]
	if len(f.unread) == 0 {
		f.unread = nil // an idle connection holds no buffer
	}
	return n, nil
}

func (f *frames) readFrame() error {
	if err := f.fill(f.header[:], &f.haveHeader); err != nil {
		return err
	}
	size := binary.BigEndian.Uint16(f.header[:])
	if size == 0 || ^size != binary.BigEndian.Uint16(f.header[2:]) {
		return errChecksum
	}
	if f.body == nil {
		f.body = make([]byte, size)
	}
	if err := f.fill(f.body, &f.haveBody); err != nil {
		return err
	}
	if crc32.ChecksumIEEE(f.body) != binary.BigEndian.Uint32(f.header[4:]) {
		return errChecksum
	}
	f.unread = f.body
	f.body = nil
	f.haveHeader, f.haveBody = 0, 0
	return nil
}

func (f *frames) fill(b []byte, have *int) error {
	n, err := io.ReadFull(f.socket, b[*have:])
	*have += n
	f.socketFailed = err != nil
	return err
}

// Write takes one record, or a flight of the handshake. Both are well under 64 KiB.
func (f *frames) Write(p []byte) (int, error) {
	f.mu.Lock()
	f.queued = binary.BigEndian.AppendUint16(f.queued, uint16(len(p)))
	f.queued = binary.BigEndian.AppendUint16(f.queued, ^uint16(len(p)))
	f.queued = binary.BigEndian.AppendUint32(f.queued, crc32.ChecksumIEEE(p))
	f.queued = append(f.queued, p...)
	f.mu.Unlock()
	if f.queueing {
		return len(p), nil
	}
	if _, err := f.socket.Write(f.takeQueued()); err != nil {
		f.socketFailed = true
		return 0, err
	}
	return len(p), nil
}

func (f *frames) takeQueued() []byte {
	f.mu.Lock()
	defer f.mu.Unlock()
	queued := f.queued
	f.queued = nil
	return queued
}
