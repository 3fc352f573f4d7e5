package device

import (
	"bytes"
	"encoding/binary"
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce/ptx"
	"github.com/weftccl/weft/internal/host/cuda"
	"github.com/weftccl/weft/internal/host/hostshm"
)

// Staging is the buffers through which the GPUs of one host run a region's schedules. There
// are two versions of each block: in pinned memory that the ranks share, and, where the GPUs
// reach each other, on the GPU of one rank, its home. A rank with host buffers needs the first.
type Staging struct {
	Geometry  hostshm.Geometry
	LocalRank int
	Host      []byte

	// Span is the bytes of a buffer that each GPU has room for: its rank's share, or all.
	Span int

	pinned  uintptr
	peers   []uintptr // by local rank; nil unless proved
	scratch uintptr
}

// The head of the shared memory has a line for the rank that has failed, and one for each rank's calls.
const (
	headBytes = 4096
	lineBytes = 128
)

// StagingBytes returns the length of the shared memory.
func StagingBytes(g hostshm.Geometry) int { return headBytes + g.Stagings*g.StagingBytes }

// Share returns the bytes of one rank's part of a buffer.
func (s *Staging) Share() int { return s.Geometry.StagingBytes / s.Geometry.Ranks &^ 63 }

func (s *Staging) offset(tile int) int {
	return headBytes + tile%s.Geometry.Stagings*s.Geometry.StagingBytes
}

// Buffer returns a tile's buffer, for the host.
func (s *Staging) Buffer(tile int) unsafe.Pointer { return unsafe.Pointer(&s.Host[s.offset(tile)]) }

// Operand returns an offset of a tile's buffer, for a kernel. With a negative home it is always pinned.
func (s *Staging) Operand(tile, offset, home int) ptx.Operand {
	pinned := s.pinned + uintptr(s.offset(tile)+offset)
	if s.peers == nil || home < 0 {
		return ptx.Operand{pinned, pinned}
	}
	return ptx.Operand{InPeerMemory: s.peers[home] + uintptr(tile%s.Geometry.Stagings*s.Span+offset%s.Span), InPinnedMemory: pinned}
}

// Peers reports whether the shares lie on the GPUs.
func (s *Staging) Peers() bool { return s.peers != nil }

// Failed returns the word that holds a local rank, plus one, once its stream has been released.
// That stream may then overwrite what others are reading.
func (s *Staging) Failed() *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&s.Host[0])) }

// FailedAt returns that word's address on the device.
func (s *Staging) FailedAt() uintptr { return s.pinned }

// Calls returns the count of the calls that a local rank has finished.
func (s *Staging) Calls(localRank int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&s.Host[(1+localRank)*lineBytes]))
}

// Scratch returns device memory for the input of so many tiles.
func (s *Staging) Scratch(d *Device, tiles int) (_ Memory, err error) {
	if s.scratch == 0 {
		s.scratch, err = d.Own(tiles * s.Span)
	}
	return onGPU(s.scratch, tiles*s.Span), err
}

// Pin lets d reach the shared memory, unless it does already.
func (s *Staging) Pin(d *Device) (err error) {
	if s.pinned == 0 {
		s.pinned, err = d.Share(s.Host)
	}
	return err
}

// ProvePinned pins the shared memory, and checks that kernels read and write it.
func (s *Staging) ProvePinned(d *Device) error {
	if err := s.Pin(d); err != nil {
		return err
	}
	s.mark(s.LocalRank)
	return s.expect(d, s.probe(0), s.LocalRank)
}

// OwnBytes returns the length of a rank's part on its GPU.
func (s *Staging) OwnBytes() int { return s.Geometry.Stagings * s.Span }

// Reach maps the other ranks' shares, and writes this rank's mark in each.
func (s *Staging) Reach(d *Device, own uintptr, handles []cuda.Handle) (shares []uintptr, err error) {
	s.mark(s.LocalRank)
	for localRank, h := range handles {
		share := own
		if localRank != s.LocalRank {
			if share, err = d.Import(h); err != nil {
				return nil, err
			}
			d.OnFree(func() error { return d.Unimport(share) })
		}
		if err := d.copyNow(share+uintptr(s.LocalRank*markBytes), s.probe(0), markBytes); err != nil {
			return nil, err
		}
		shares = append(shares, share)
	}
	return shares, nil
}

// ProvePeers checks that every share shows every rank's mark, once all have written theirs.
func (s *Staging) ProvePeers(d *Device, shares []uintptr) error {
	for _, share := range shares {
		for localRank := range shares {
			if err := s.expect(d, share+uintptr(localRank*markBytes), localRank); err != nil {
				return err
			}
		}
	}
	return nil
}

// UsePeers puts the shares on the GPUs.
func (s *Staging) UsePeers(shares []uintptr) { s.peers = shares }

const markBytes = 16

func markOf(localRank int) []byte {
	return binary.LittleEndian.AppendUint32([]byte("weft's proof"), uint32(localRank))
}

// probe returns the device's address of one of two marks at the start of this rank's pinned share.
func (s *Staging) probe(i int) uintptr { return s.pinned + uintptr(s.probeOffset(i)) }

func (s *Staging) probeOffset(i int) int { return headBytes + s.LocalRank*s.Share() + i*markBytes }

func (s *Staging) mark(localRank int) { copy(s.Host[s.probeOffset(0):], markOf(localRank)) }

func (s *Staging) expect(d *Device, address uintptr, localRank int) error {
	got := s.Host[s.probeOffset(1):][:markBytes]
	clear(got)
	if err := d.copyNow(s.probe(1), address, markBytes); err != nil {
		return err
	}
	if !bytes.Equal(got, markOf(localRank)) {
		return errors.New("a kernel did not read what had been written there; check the IOMMU and the PCIe switches' ACS")
	}
	return nil
}

func (d *Device) copyNow(dst, src uintptr, bytes int) error {
	return d.launchNow(&ptx.Work{Routine: ptx.Copy, Bytes: bytes, To: ptx.Operand{dst}, From: []ptx.Operand{{src}}})
}

// launchNow runs a kernel on a stream of its own, and waits for that.
func (d *Device) launchNow(w *ptx.Work) (err error) {
	if d.ownStream == 0 {
		if d.ownStream, err = d.NewStream(); err != nil {
			return err
		}
		d.OnFree(func() error { return d.DestroyStream(d.ownStream) })
	}
	if err := d.Launch(d.ownStream, w); err != nil {
		return err
	}
	return d.Synchronize(d.ownStream)
}
