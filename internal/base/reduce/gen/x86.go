package main

import (
	"fmt"
	"slices"
	"strings"
)

// prefetchAhead is how far, in bytes, reading runs ahead of the arithmetic.
const prefetchAhead = 1024

// x86 writes AVX2 with F16C, or AVX-512 F, BW and DQ. It keeps to the first 16
// vector registers, whose upper halves VZEROUPPER clears.
type x86 struct {
	*listing
	wide        bool
	whole, half string // the prefixes of a register, and of its lower half
	halfSuffix  string // of the instructions that extract and insert a half
	constants   []uint64
	prefetches  int // numbers their labels
}

func newAVX2() *x86 {
	return &x86{whole: "Y", half: "X", halfSuffix: "F128", listing: &listing{name: "avx2", arch: "amd64", vector: 32, move: "MOVQ", regs: x86Regs}}
}

func newAVX512() *x86 {
	return &x86{wide: true, whole: "Z", half: "Y", halfSuffix: "F64X4",
		listing: &listing{name: "avx512", rest: "avx2", arch: "amd64", vector: 64, move: "MOVQ", regs: x86Regs}}
}

var x86Regs = strings.Fields("R8 DI SI DX AX CX R9 R10 R11 R12 BX R13 R14")

func (m *x86) v(n int) string   { return fmt.Sprint(m.whole, n) }
func (m *x86) low(n int) string { return fmt.Sprint(m.half, n) }

func (m *x86) address(p place) string {
	return fmt.Sprintf("%d(%s)(%s*1)", p.offset, m.regs[p.base], m.regs[rAt])
}

// constant names a vector in memory, so that short calls set nothing up.
func (m *x86) constant(pattern uint64) string {
	if !slices.Contains(m.constants, pattern) {
		m.constants = append(m.constants, pattern)
	}
	return fmt.Sprintf("all%016x<>(SB)", pattern)
}

func (m *x86) data() string {
	var b strings.Builder
	for _, c := range m.constants {
		b.WriteString("\n")
		for at := 0; at < m.vector; at += 8 {
			fmt.Fprintf(&b, "DATA all%016[1]x<>+%[2]d(SB)/8, $%#[1]x\n", c, at)
		}
		fmt.Fprintf(&b, "GLOBL %s, RODATA|NOPTR, $%d\n", m.constant(c), m.vector)
	}
	return b.String()
}

// op writes to = left op right, where right may be in memory or an immediate.
func (m *x86) op(mnemonic string, left int, right string, to int) {
	m.emit("%s %s, %s, %s", mnemonic, right, m.v(left), m.v(to))
}

func (m *x86) enter(elem)                 {}
func (m *x86) leave()                     { m.emit("VZEROUPPER") }
func (m *x86) fence()                     { m.emit("SFENCE") }
func (m *x86) loadFlag(arg string, r reg) { m.emit("MOVBQZX %s(FP), %s", arg, m.regs[r]) }
func (m *x86) add(n int, r reg)           { m.emit("ADDQ $%d, %s", n, m.regs[r]) }

func (m *x86) addReg(from, to reg, shift int) {
	m.emit("LEAQ (%s)(%s*%d), %[1]s", m.regs[to], m.regs[from], 1<<shift)
}

func (m *x86) jumpIfZero(r reg, label string) {
	m.emit("TESTQ %s, %[1]s", m.regs[r])
	m.emit("JEQ %s", label)
}

func (m *x86) jumpIf(cond string, a, b reg, label string) {
	m.emit("CMPQ %s, %s", m.regs[a], m.regs[b])
	m.emit("J%s %s", cond, label)
}

func (m *x86) jumpIfShort(bytes int, label string) {
	m.emit("LEAQ %d(%s), %s", bytes, m.regs[rAt], m.regs[rTemp])
	m.jumpIf("GT", rTemp, rTo, label)
}

// prefetch stops short of the end, since another core may be writing what follows.
func (m *x86) prefetch(base reg, k keeping) {
	end := prefetchAhead + unroll*m.vector
	m.prefetches++
	skip := fmt.Sprint("fetched", m.prefetches)
	m.jumpIfShort(end, skip)
	for offset := prefetchAhead; offset < end; offset += cacheLine {
		m.emit("PREFETCH%s %s", [...]string{allCaches: "T0", nearestCache: "NTA"}[k], m.address(place{base: base, offset: offset}))
	}
	m.label(skip)
}

func (m *x86) load(p place, v int) {
	switch p.bytes {
	case 1, 2:
		m.emit("MOV%cLZX %s, %s", " BW"[p.bytes], m.address(p), m.regs[rTemp])
		m.emit("VMOVD %s, X%d", m.regs[rTemp], v)
	case 4, 8:
		m.emit("VMOV%c %s, X%d", widthLetter(p.bytes), m.address(p), v)
	default:
		m.emit("VMOVUPS %s, %s", m.address(p), m.v(v))
	}
}

func (m *x86) store(v int, p place) {
	switch p.bytes {
	case 1, 2:
		m.emit("VPEXTR%c $0, X%d, %s", widthLetter(p.bytes), v, m.address(p))
	case 4, 8:
		m.emit("VMOV%c X%d, %s", widthLetter(p.bytes), v, m.address(p))
	default:
		m.emit("VMOVUPS %s, %s", m.v(v), m.address(p))
	}
}

func (m *x86) stream(base reg) {
	for v := range unroll {
		m.emit("VMOVNTPS %s, %s", m.v(v), m.address(place{base: base, offset: v * m.vector}))
	}
}

func widthLetter(bytes int) byte { return " BW D   Q"[bytes] }

func floatSuffix(e elem) string {
	if e.double() {
		return "PD"
	}
	return "PS"
}

// widen splits float16 into its lower and upper halves, and bfloat16 into its
// even and odd elements, which needs no shuffle.
func (m *x86) widen(e elem, p place, v int) {
	second := v + unroll
	if e.name == "Float16" && p.bytes == m.vector {
		for _, part := range e.parts(v) {
			m.emit("VCVTPH2PS %s, %s", m.address(p), m.v(part))
			p.offset += m.vector / 2
		}
		return
	}
	m.load(p, v)
	if e.name == "BFloat16" {
		m.op("VANDPS", v, m.constant(upperHalf), second)
		m.op("VPSLLD", v, "$16", v)
		return
	}
	m.emit("VEXTRACT%s $1, %s, %s", m.halfSuffix, m.v(v), m.low(second))
	m.emit("VCVTPH2PS %s, %s", m.low(v), m.v(v))
	m.emit("VCVTPH2PS %s, %s", m.low(second), m.v(second))
}

func (m *x86) narrow(e elem, v int, exact bool) {
	second := v + unroll
	if e.name == "Float16" {
		m.emit("VCVTPS2PH $0, %s, %s", m.v(v), m.low(v))
		m.emit("VCVTPS2PH $0, %s, %s", m.v(second), m.low(second))
		m.op("VINSERT"+m.halfSuffix, v, "$1, "+m.low(second), v)
		return
	}
	if !exact {
		m.roundBFloat16(e, v)
	}
	m.op("VPSRLD", v, "$16", v)
	if !m.wide {
		m.op("VPBLENDW", v, "$0xaa, "+m.v(second), v)
		return
	}
	m.op("VANDPS", second, m.constant(upperHalf), second)
	m.op("VORPS", v, m.v(second), v)
}

func (m *x86) roundBFloat16(e elem, v int) {
	// VCVTNEPS2BF16 would flush subnormals, so this rounds with integers.
	for _, part := range e.parts(v) {
		m.op("VPSRLD", part, "$16", vTemp)
		m.op("VANDPS", vTemp, m.constant(twice), vTemp)
		m.op("VPADDD", part, m.constant(underHalf), part)
		m.op("VPADDD", part, m.v(vTemp), part)
	}
}

func (m *x86) apply(e elem, op string, operand, acc int) {
	width := string(widthLetter(e.size))
	switch {
	case e.float:
		m.applyFloat(floatSuffix(e), op, operand, acc)
	case op == "And" || op == "Or" || op == "Xor":
		m.op("V"+strings.ToUpper(op)+"PS", acc, m.v(operand), acc)
	case op == "Sum":
		m.op("VPADD"+width, acc, m.v(operand), acc)
	case op == "Prod" && e.size == 1:
		m.multiplyBytes(operand, acc)
	case op == "Prod" && e.size == 8 && !m.wide:
		m.multiplyQuads(operand, acc)
	case op == "Prod":
		m.op("VPMULL"+width, acc, m.v(operand), acc)
	case e.size == 8 && !m.wide:
		m.chooseQuads(e, op, operand, acc)
	case e.unsigned:
		m.op("VP"+strings.ToUpper(op)+"U"+width, acc, m.v(operand), acc)
	default:
		m.op("VP"+strings.ToUpper(op)+"S"+width, acc, m.v(operand), acc)
	}
}

func (m *x86) applyFloat(suffix, op string, operand, acc int) {
	if op != "Min" && op != "Max" {
		m.op(map[string]string{"Sum": "VADD", "Prod": "VMUL", "Div": "VDIV"}[op]+suffix, acc, m.v(operand), acc)
		return
	}
	// Given a NaN or two zeros, x86 returns the second operand. Trying both
	// orders and merging the bits keeps a NaN, and prefers -0.
	mnemonic := "V" + strings.ToUpper(op) + suffix
	m.op(mnemonic, acc, m.v(operand), vTemp)
	m.op(mnemonic, operand, m.v(acc), acc)
	if op == "Min" {
		m.op("VORPS", acc, m.v(vTemp), acc)
		return
	}
	// The orders differ by -0 just where +0 must win, and -0 - -0 is +0.
	m.op("VXORPS", acc, m.v(vTemp), vTemp2)
	m.op("VORPS", acc, m.v(vTemp), acc)
	m.op("VSUB"+suffix, acc, m.v(vTemp2), acc)
}

// multiplyBytes does the even and the odd bytes as two 16-bit products.
func (m *x86) multiplyBytes(operand, acc int) {
	const even = 0x00ff00ff00ff00ff
	m.op("VPSRLW", acc, "$8", vTemp)
	m.op("VANDPS", operand, m.constant(even<<8), vTemp2)
	m.op("VPMULLW", vTemp, m.v(vTemp2), vTemp)
	m.op("VPMULLW", acc, m.v(operand), acc)
	m.op("VANDPS", acc, m.constant(even), acc)
	m.op("VORPS", acc, m.v(vTemp), acc)
}

// multiplyQuads builds a 64-bit product from three 32-bit ones.
func (m *x86) multiplyQuads(operand, acc int) {
	m.op("VPSRLQ", acc, "$32", vTemp)
	m.op("VPMULUDQ", vTemp, m.v(operand), vTemp)
	m.op("VPSRLQ", operand, "$32", vTemp2)
	m.op("VPMULUDQ", vTemp2, m.v(acc), vTemp2)
	m.op("VPADDQ", vTemp, m.v(vTemp2), vTemp)
	m.op("VPSLLQ", vTemp, "$32", vTemp)
	m.op("VPMULUDQ", acc, m.v(operand), acc)
	m.op("VPADDQ", acc, m.v(vTemp), acc)
}

// chooseQuads is Min or Max from AVX2's only 64-bit comparison, a signed one.
func (m *x86) chooseQuads(e elem, op string, operand, acc int) {
	left, right := acc, operand
	if e.unsigned {
		left, right = vTemp, vTemp2
		m.op("VPXOR", acc, m.constant(e.sign()), left)
		m.op("VPXOR", operand, m.constant(e.sign()), right)
	}
	if op == "Max" {
		left, right = right, left
	}
	m.op("VPCMPGTQ", left, m.v(right), vTemp)
	m.op("VBLENDVPD", acc, m.v(vTemp)+", "+m.v(operand), acc)
}

// Predicates of VCMPPS and VCMPPD.
const (
	unordered      = "$3, "
	notLessOrEqual = "$22, "
)

func (m *x86) canonicalNaN(e elem, v int) {
	suffix := floatSuffix(e)
	nan := m.constant(e.nan())
	if m.wide {
		m.emit("VCMP%s %s%s, %[3]s, K1", suffix, unordered, m.v(v))
		m.emit("VMOVU%s %s, K1, %s", suffix, nan, m.v(v))
		return
	}
	m.op("VCMP"+suffix, v, unordered+m.v(v), vTemp)
	m.op("VBLENDV"+suffix, v, m.v(vTemp)+", "+nan, v)
}

func (m *x86) jumpIfHuge(e elem, vs []int, label string) {
	// Without their signs, floats are in the order of their bits, with NaN on top.
	// For float64, the greater of each half is no less than the greater whole.
	m.op("VANDPS", vs[0], m.constant(^e.sign()), vTemp)
	for _, v := range vs[1:] {
		m.op("VANDPS", v, m.constant(^e.sign()), vTemp2)
		m.op("VPMAXUD", vTemp, m.v(vTemp2), vTemp)
	}
	compare := "VCMP" + floatSuffix(e)
	limit := notLessOrEqual + m.constant(e.largest)
	if m.wide {
		m.emit("%s %s, %s, K1", compare, limit, m.v(vTemp))
		m.emit("KORTESTW K1, K1")
	} else {
		m.op(compare, vTemp, limit, vTemp)
		m.emit("VTESTPS %s, %[1]s", m.v(vTemp))
	}
	m.emit("JNE %s", label)
}

func (m *x86) broadcast(e elem, float64At string, v int) {
	if e.double() {
		m.emit("VBROADCASTSD %s, %s", float64At, m.v(v))
		return
	}
	m.emit("VMOVSD %s, X%d", float64At, v)
	m.emit("VCVTSD2SS X%d, X%[1]d, X%[1]d", v)
	m.emit("VBROADCASTSS X%d, %s", v, m.v(v))
}
