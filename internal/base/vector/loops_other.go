//go:build !amd64

package vector

func usable() []width { return []width{0} }

// With no width but 0, nothing calls these.

func expandKey(*gcmKey, *[16]byte) {}

func (width) crypt(_ *gcmKey, _ *gcmState, _, _ []byte) {}

func (width) hash(*gcmKey, *gcmState, []byte) {}

func (width) cryptAndHash(_ *gcmKey, _ *gcmState, _, _, _ []byte) {}

func (width) foldCRC(uint32, *[2]uint64, []byte) uint32 { return 0 }
