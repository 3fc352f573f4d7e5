package reduce

import (
	"unsafe"

	"github.com/weftccl/weft/internal/base/fpmode"
)

// A scaleFunc multiplies bytes [from, to) of src by a factor, into dst.
type scaleFunc func(dst, src unsafe.Pointer, factor float64, from, to int)

// Scaler multiplies floats by a factor. It holds the arguments that the assembly
// takes by address, which would otherwise be allocated for each call.
type Scaler struct {
	src    [1]unsafe.Pointer
	factor float64
}

// Scale stores factor * src in dst. Types under 32 bits are multiplied in float32,
// so that the factor is not rounded to them.
func (s *Scaler) Scale(t Type, dst, src unsafe.Pointer, factor float64, bytes int) {
	defer fpmode.Default().Restore()
	k := For(t, Sum)
	if k.mean == nil {
		k.scale(dst, src, factor, 0, bytes)
		return
	}
	*s = Scaler{[1]unsafe.Pointer{src}, factor}
	for at := 0; at < bytes; {
		from := k.mean(nil, dst, s.src[:], &s.factor, 0, 1, at, bytes, false)
		at = min(from+meanBlock, bytes)
		k.scale(dst, src, factor, from, at)
	}
	s.src[0] = nil
}
