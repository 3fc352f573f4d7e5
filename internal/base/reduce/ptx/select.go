package ptx

import (
	"fmt"
	"unsafe"
)

// A Select word lies in host memory, where reads of one address take a microsecond each and do
// not overlap. So one thread asks for its block, and blocks share reads through a slot in the
// device's memory. That holds a count, which is odd while a block is reading, and the last
// answer: a word's address, with its value, or 2 for any greater, in the low bits.
const (
	slots     = 64
	slotBytes = 16
	answerAt  = 8
)

var slotsDeclaration = fmt.Sprintf(".global .align %d .b8 slots[%d];\n", slotBytes, slots*slotBytes)

// version returns which operands to use, or ends the kernel.
func (e *entry) version() string {
	version := e.op(32, "mov.b", 0)
	selector := e.field(64, parameterName, unsafe.Offsetof(parameter{}.selector))
	e.line(".shared .align 4 .b32 selected")
	e.when(e.test(64, "ne.u", selector, 0), func() {
		e.when(e.test(32, "eq.u", e.op(32, "mov.u", "%tid.x"), 0), func() {
			if e.isPoison() { // it has one block
				e.line("st.shared.b32 [selected], %s", e.loadVolatile(32, selector, 0))
			} else {
				e.line("st.shared.b32 [selected], %s", e.shareRead(selector))
			}
		})
		e.line("bar.sync 0")
		word := e.op(32, "ld.shared.b", "[selected]")
		if e.isPoison() {
			e.line("@%s ret", e.test(32, "eq.u", word, 0))
			return
		}
		e.line("@%s ret", e.test(32, "gt.u", word, 1))
		e.set(version, "mov.b32", word)
	})
	return version
}

// shareRead returns the word at an address, from a read that began after this thread did, and so
// not one of an earlier launch. It waits only for a block that is running and waits for nothing.
func (e *entry) shareRead(address string) string {
	index := e.op(64, "and.b", e.op(64, "shr.u", address, 6), slots-1)
	slot := e.op(64, "mad.lo.u", index, slotBytes, e.op(64, "mov.u", "slots"))
	answer := e.register(64)
	e.repeat(func() string {
		count := e.loadVolatile(32, slot, 0)
		fresh := e.op(32, "and.b", e.op(32, "add.u", count, 3), hex(ones(32)-1))
		done := e.label()
		e.repeat(func() string {
			e.when(e.test(32, "eq.u", e.op(32, "and.b", count, 1), 0), func() {
				found := e.op(32, "atom.global.cas.b", "["+slot+"]", count, e.op(32, "add.u", count, 1))
				e.when(e.test(32, "eq.u", found, count), func() {
					e.line("membar.gl")
					word := e.op(32, "min.u", e.loadVolatile(32, address, 0), 2)
					e.set(answer, "or.b64", address, e.value(64, "cvt.u64.u32", word))
					e.line("st.volatile.global.b64 [%s+%d], %s", slot, answerAt, answer)
					e.line("membar.gl")
					e.line("st.volatile.global.b32 [%s], %s", slot, e.op(32, "add.u", count, 2))
					e.line("bra %s", done)
				})
			})
			e.set(count, "mov.b32", e.loadVolatile(32, slot, 0))
			return e.test(32, "lt.s", e.op(32, "sub.u", count, fresh), 0)
		})
		e.line("membar.gl")
		e.set(answer, "mov.b64", e.loadVolatile(64, slot, answerAt))
		e.place(done)
		// Another stream's launch may have used the slot for its own word.
		return e.test(64, "gt.u", e.op(64, "xor.b", answer, address), 3)
	})
	return e.op(32, "and.b", e.value(32, "cvt.u32.u64", answer), 3)
}

func (w *writer) loadVolatile(width int, address string, offset int) string {
	return w.op(width, "ld.volatile.global.b", fmt.Sprintf("[%s+%d]", address, offset))
}
