package ptx

import (
	"fmt"
	"strings"
)

// A writer collects the instructions of one kernel. Operands are text: a register or a constant.
type writer struct {
	text      strings.Builder
	registers int
	labels    int
}

// predicate stands where a register's width in bits is asked for.
const predicate = 1

// line writes an instruction.
func (w *writer) line(format string, args ...any) {
	fmt.Fprintf(&w.text, "\t"+format+";\n", args...)
}

// register declares a new one.
func (w *writer) register(width int) string {
	w.registers++
	name := fmt.Sprint("%r", w.registers)
	if width == predicate {
		w.line(".reg .pred %s", name)
	} else {
		w.line(".reg .b%d %s", width, name)
	}
	return name
}

// set writes an instruction whose result goes to dst.
func (w *writer) set(dst, instruction string, operands ...any) {
	w.text.WriteString("\t" + instruction + " " + dst)
	for _, operand := range operands {
		fmt.Fprint(&w.text, ", ", operand)
	}
	w.text.WriteString(";\n")
}

// value writes an instruction whose result goes to a new register.
func (w *writer) value(width int, instruction string, operands ...any) string {
	dst := w.register(width)
	w.set(dst, instruction, operands...)
	return dst
}

// op is value for an instruction that ends in the width of its result, such as "add.u" for add.u32.
func (w *writer) op(width int, instruction string, operands ...any) string {
	return w.value(width, fmt.Sprint(instruction, width), operands...)
}

// update applies such an instruction to a register in place.
func (w *writer) update(width int, instruction, dst string, operand any) {
	w.set(dst, fmt.Sprint(instruction, width), dst, operand)
}

// test returns a predicate, for a comparison such as "lt.u".
func (w *writer) test(width int, comparison string, a, b any) string {
	return w.value(predicate, fmt.Sprint("setp.", comparison, width), a, b)
}

// field reads from the kernel's parameter. A narrow read gets the low half of a field.
func (w *writer) field(width int, base string, offset uintptr) string {
	return w.op(width, "ld.param.b", fmt.Sprintf("[%s+%d]", base, offset))
}

func (w *writer) label() string {
	w.labels++
	return fmt.Sprint("L", w.labels)
}

func (w *writer) place(label string) { w.text.WriteString(label + ":\n") }

// when runs body in the threads where a predicate holds.
func (w *writer) when(holds string, body func()) {
	end := w.label()
	w.line("@!%s bra %s", holds, end)
	body()
	w.place(end)
}

// repeat runs body, and again for as long as the predicate that it returns holds.
func (w *writer) repeat(body func() string) {
	top := w.label()
	w.place(top)
	w.line("@%s bra %s", body(), top)
}

// each runs body for at, at+step and so on below end. It changes at.
func (w *writer) each(at string, end, step any, body func()) {
	w.when(w.test(64, "lt.u", at, end), func() {
		w.repeat(func() string {
			body()
			w.update(64, "add.u", at, step)
			return w.test(64, "lt.u", at, end)
		})
	})
}

// hex writes bits as an integer constant.
func hex(bits uint64) string { return fmt.Sprintf("%#x", bits) }

// ones returns a mask of the low n bits.
func ones(n int) uint64 { return 1<<n - 1 }
