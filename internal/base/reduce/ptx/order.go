package ptx

import (
	"fmt"
	"unsafe"

	"github.com/weftccl/weft/internal/base/reduce"
)

// order maps elements to signed keys, of which the least wins. So one kernel for each size
// serves Min and Max of every type. Elements lie at the top of their register.
type order struct {
	negative uint64 // the bits to invert in an element whose sign is set
	flip     uint64 // the bits to invert in every element
	lastNum  uint64 // the greatest magnitude that is not a NaN
}

func orderOf(t reduce.Type, op reduce.Op) order {
	t = partOf(t)
	width := registerWidth(t.Size())
	o := order{lastNum: ones(width - 1)}
	switch {
	case t.IsFloat():
		o.negative = ones(width - 1)
		o.lastNum = formats[t].lastNum << (width - 8*t.Size())
	case t == reduce.Uint8, t == reduce.Uint16, t == reduce.Uint32, t == reduce.Uint64:
		o.flip = 1 << (width - 1)
	}
	if op == reduce.Max {
		o.flip ^= ones(width)
	}
	return o
}

func orderKernel(size int) *kernel {
	width := registerWidth(size)
	shift, magnitude := width-8*size, hex(ones(width-1))
	field := func(w *writer, offset uintptr) string {
		return w.field(width, parameterName, unsafe.Offsetof(parameter{}.order)+offset)
	}
	flip := func(w *writer, x string) string {
		return w.op(width, "xor.b", x, field(w, unsafe.Offsetof(order{}.flip)))
	}
	invertNegative := func(w *writer, x string) string {
		mask := w.op(width, "and.b", w.op(width, "shr.s", x, width-1), field(w, unsafe.Offsetof(order{}.negative)))
		return w.op(width, "xor.b", x, mask)
	}
	isNaN := func(w *writer, x string) string {
		return w.test(width, "gt.u", w.op(width, "and.b", x, magnitude), field(w, unsafe.Offsetof(order{}.lastNum)))
	}
	k := newKernel(fmt.Sprint("order_", 8*size), size, "min.s", ones(width-1))
	k.widen = func(w *writer, x string) string {
		x = w.op(width, "shl.b", x, shift)
		return w.op(width, "selp.b", hex(1<<(width-1)), flip(w, invertNegative(w, x)), isNaN(w, x))
	}
	k.narrow = func(w *writer, key string) string {
		x := invertNegative(w, flip(w, key))
		return w.op(width, "shr.u", w.op(width, "selp.b", magnitude, x, isNaN(w, x)), shift)
	}
	return k
}
