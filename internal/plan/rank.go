package plan

import (
	"encoding/binary"
	"fmt"

	"github.com/weftccl/weft/transport"
)

// RankInfo is what a rank tells all the others at start-up.
type RankInfo struct {
	Host    uint64 // ranks of one host try to share memory
	Machine uint32 // ranks of one machine compete for its cores
	Process uint32
	NetMBs  uint32 // see [NetMBs]

	Position                uint16 // of its NUMA node or GPU in the host's best ring
	FirstCPU, LastCPU, CPUs uint16 // the bounds and the size of its affinity

	Shm, Network bool // it has such a transport
}

// NetMBs is a host's network bandwidth in MB/s each way: the sum of what each
// device in use can carry to the rank's memory.
func NetMBs(devices []transport.Device) (mbs uint32) {
	for _, d := range devices {
		if d.Used {
			mbs += uint32(1000 * d.PathGBs)
		}
	}
	return mbs
}

// encodedBytes is kept small, since every rank holds that much for every other.
const encodedBytes = 30

// Encode returns the bytes that Decode reads.
func (r RankInfo) Encode() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, r) // a fixed-size struct always encodes
	return b
}

// Decode reads what a peer encoded. It avoids reflection, since start-up calls
// it for every rank.
func Decode(b []byte) (RankInfo, error) {
	if len(b) != encodedBytes {
		return RankInfo{}, fmt.Errorf("its description has %d bytes, not %d; run the same version of weft on every rank", len(b), encodedBytes)
	}
	le := binary.LittleEndian
	return RankInfo{
		Host: le.Uint64(b), Machine: le.Uint32(b[8:]), Process: le.Uint32(b[12:]), NetMBs: le.Uint32(b[16:]),
		Position: le.Uint16(b[20:]), FirstCPU: le.Uint16(b[22:]), LastCPU: le.Uint16(b[24:]), CPUs: le.Uint16(b[26:]),
		Shm: b[28] != 0, Network: b[29] != 0,
	}, nil
}
