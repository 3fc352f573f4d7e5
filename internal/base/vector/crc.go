package vector

import (
	"hash/crc32"
	"math/bits"
)

const (
	// crcFrom is the length from which folding is faster.
	crcFrom = 2 << 10

	// crcStride is the bytes that one turn of the loop takes, at either width.
	crcStride = 512
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	foldBy     = foldFactors(crcStride)
)

// UpdateCRC32C is crc32.Update with Castagnoli's polynomial.
func UpdateCRC32C(crc uint32, data []byte) uint32 { return best.updateCRC(crc, data) }

func (w width) updateCRC(crc uint32, data []byte) uint32 {
	if w != 0 && len(data) >= crcFrom {
		whole := len(data) &^ (crcStride - 1)
		crc = ^w.foldCRC(^crc, &foldBy, data[:whole])
		data = data[whole:]
	}
	return crc32.Update(crc, castagnoli, data)
}

// foldFactors returns what the two halves of a block are multiplied by, to give a block that
// adds the same to the CRC so many bytes further on.
func foldFactors(distance int) [2]uint64 {
	power := func(n int) uint64 { // of x, modulo the polynomial
		r := uint32(1)
		for range n {
			r = r<<1 ^ -(r>>31)&bits.Reverse32(crc32.Castagnoli)
		}
		return uint64(bits.Reverse32(r)) << 1
	}
	return [2]uint64{power(8*distance + 32), power(8*distance - 32)}
}
