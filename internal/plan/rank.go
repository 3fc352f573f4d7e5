package plan

import (
	"encoding/binary"
	"fmt"
)

// RankInfo is a rank, as the planner sees it.
type RankInfo struct {
	Host    uint64 // ranks of one host try to share memory
	Machine uint32 // ranks of one machine compete for its cores
	Process uint32

	Hardware *Hardware // nil if it is unknown
	NetMBs   uint32    // of its host, each way, where Hardware lists no ports

	FirstCPU, LastCPU, CPUs uint16 // the bounds and the size of its affinity

	// Where it runs. [Hardware.Pin] sets these; New guesses a Node for the other ranks.
	Node          uint16 // which of its host's NUMA nodes, or else GPUs
	AtGPU, Pinned bool
	Near          uint64 // the set of Hardware.Ports that it should use, if pinned
	LocalRank     uint16 // as its launcher gave it, for the guess

	Shm, Network bool // it has such a transport
}

// Intro is what a rank tells all the others at start-up. It is kept small, since
// every rank holds one for every other. So Hardware travels apart, once for each kind.
type Intro struct {
	RankInfo
	HardwareID uint64
	Location   string // see [FabricHost]
}

// introBytes is the length of an Intro without its location.
const introBytes = 46

// Encode returns the bytes that Decode reads.
func (in Intro) Encode() []byte {
	var b []byte
	for _, field := range []any{
		in.Host, in.Machine, in.Process, in.HardwareID, in.Near,
		[]uint16{in.Node, in.FirstCPU, in.LastCPU, in.CPUs, in.LocalRank}, []bool{in.AtGPU, in.Pinned, in.Shm, in.Network},
	} {
		b, _ = binary.Append(b, binary.LittleEndian, field) // values of a fixed size always encode
	}
	return append(b, in.Location...)
}

// Decode reads what a peer encoded. It avoids reflection, since start-up calls
// it for every rank.
func Decode(b []byte) (Intro, error) {
	if len(b) < introBytes || len(b) > introBytes+maxLocation {
		return Intro{}, fmt.Errorf("its description has %d bytes; run the same version of weft on every rank", len(b))
	}
	le := binary.LittleEndian
	return Intro{HardwareID: le.Uint64(b[16:]), Location: string(b[introBytes:]), RankInfo: RankInfo{
		Host: le.Uint64(b), Machine: le.Uint32(b[8:]), Process: le.Uint32(b[12:]), Near: le.Uint64(b[24:]),
		Node: le.Uint16(b[32:]), FirstCPU: le.Uint16(b[34:]), LastCPU: le.Uint16(b[36:]), CPUs: le.Uint16(b[38:]),
		LocalRank: le.Uint16(b[40:]), AtGPU: b[42] != 0, Pinned: b[43] != 0, Shm: b[44] != 0, Network: b[45] != 0,
	}}, nil
}
