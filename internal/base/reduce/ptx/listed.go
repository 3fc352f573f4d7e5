package ptx

import (
	"fmt"
	"unsafe"
)

// Listing is the copy that a launch of Listed makes. The kernel reads it when it runs.
type Listing struct {
	To, From, Bytes uint64
	_               uint64
}

// listedBlocks keep PCIe busy. Each reads the listing from the host, and those reads do not overlap.
const listedBlocks = 16

func (e *entry) writeListed() {
	e.version()
	const words = 3
	e.line(".shared .align 8 .b8 listing[%d]", 8*words)
	lane := e.op(32, "mov.u", "%tid.x")
	e.when(e.test(32, "lt.u", lane, words), func() {
		listing := e.field(64, parameterName, unsafe.Offsetof(parameter{}.versions)+unsafe.Offsetof(operands{}.from))
		e.line("st.shared.b64 [%s], %s", e.indexed(e.op(64, "mov.u", "listing"), lane), e.loadVolatile(64, e.indexed(listing, lane), 0))
	})
	e.line("bar.sync 0")
	read := func(offset uintptr) string { return e.op(64, "ld.shared.b", fmt.Sprintf("[listing+%d]", offset)) }
	var l Listing
	to, from := read(unsafe.Offsetof(l.To)), read(unsafe.Offsetof(l.From))
	bytes := read(unsafe.Offsetof(l.Bytes))
	thread := e.op(32, "mad.lo.u", e.op(32, "mov.u", "%ctaid.x"), blockThreads, lane)
	threads := e.op(32, "mul.lo.u", e.op(32, "mov.u", "%nctaid.x"), blockThreads)

	// Each width takes what the wider ones have left, if both addresses are aligned to it.
	start := e.op(64, "mov.b", 0)
	for _, a := range []access{{words: 4, size: 4}, {words: 1, size: 4}, {words: 1, size: 1}} {
		width := a.words * a.size
		aligned := e.test(64, "eq.u", e.op(64, "and.b", e.op(64, "or.b", to, from), width-1), 0)
		end := e.op(64, "selp.b", e.op(64, "and.b", bytes, hex(-uint64(width))), start, aligned)
		at := e.value(64, "mad.wide.u32", thread, width, start)
		e.each(at, end, e.value(64, "mul.wide.u32", threads, width), func() {
			var registers []string
			for range a.words {
				registers = append(registers, e.register(32))
			}
			e.line("ld.volatile.global%s %s, [%s]", a.shape(), list(registers), e.op(64, "add.u", from, at))
			e.line("st.global%s [%s], %s", a.shape(), e.op(64, "add.u", to, at), list(registers))
		})
		start = end
	}
	e.line("ret")
}
