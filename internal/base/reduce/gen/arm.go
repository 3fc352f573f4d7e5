package main

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"
)

// arm writes NEON, using only what every 64-bit Arm processor has.
type arm struct {
	*listing
	constants []uint64 // of this routine, from firstConstant on
}

const (
	firstConstant = 16
	// rAddress is a place's base plus rAt: Arm cannot add an offset as well.
	rAddress = 13
)

func newARM() *arm {
	return &arm{listing: &listing{
		name: "neon", arch: "arm64", vector: 16, move: "MOVD",
		regs: strings.Fields("R0 R1 R2 R3 R4 R5 R6 R7 R8 R9 R10 R11 R12"),
	}}
}

// Go's assembler lacks most of NEON, so these are encoded here. Each is the
// form for whole vectors of the narrowest lanes, with all registers 0.
var encodings = map[string]uint32{
	"add": 0x4e208400, "mul": 0x4e209c00,
	"smin": 0x4e206c00, "smax": 0x4e206400, "umin": 0x6e206c00, "umax": 0x6e206400,
	"cmgt": 0x4e203400, "cmhi": 0x6e203400,
	"fadd": 0x4e20d400, "fmul": 0x6e20dc00, "fdiv": 0x6e20fc00,
	"fmin": 0x4ea0f400, "fmax": 0x4e20f400,
	"fcmeq": 0x4e20e400, "facge": 0x6e20ec00,

	"fcvtl": 0x0e217800, "fcvtl2": 0x4e217800, "fcvtn": 0x0e216800, "fcvtn2": 0x4e216800,
	"uminv": 0x6eb1a800,
}

// binary writes to = left op right, on the lanes that e is computed in.
func (m *arm) binary(mnemonic string, e elem, to, left, right int) {
	size := bits.TrailingZeros(uint(e.size))
	if e.float {
		size = e.size / 8
	}
	m.word(encodings[mnemonic], size<<22|right<<16|left<<5|to, fmt.Sprintf("%s v%d, v%d, v%d", mnemonic, to, left, right))
}

func (m *arm) unary(mnemonic string, to, from int) {
	m.word(encodings[mnemonic], from<<5|to, fmt.Sprintf("%s v%d, v%d", mnemonic, to, from))
}

func (m *arm) word(opcode uint32, fields int, meaning string) {
	m.emit("WORD $%#08x // %s", int64(opcode)|int64(fields), meaning)
}

func (m *arm) bitwise(mnemonic string, to, left, right int) {
	m.emit("%s V%d.B16, V%d.B16, V%d.B16", mnemonic, right, left, to)
}

func (m *arm) enter(e elem) {
	m.constants = nil
	if e.float {
		m.constants = []uint64{e.nan()}
	}
	if e.name == "BFloat16" {
		m.constants = append(m.constants, upperHalf, underHalf, twice)
	}
	for i, c := range m.constants {
		m.fill(c, firstConstant+i)
	}
}

func (m *arm) constant(pattern uint64) int {
	i := slices.Index(m.constants, pattern)
	if i < 0 {
		panic(fmt.Sprintf("enter did not load %#x", pattern))
	}
	return firstConstant + i
}

func (m *arm) fill(pattern uint64, v int) {
	m.emit("MOVD $%#x, %s", pattern, m.regs[rTemp])
	m.emit("VDUP %s, V%d.D2", m.regs[rTemp], v)
}

func (m *arm) data() string               { return "" }
func (m *arm) leave()                     {}
func (m *arm) prefetch(reg, keeping)      {}
func (m *arm) fence()                     { m.emit("DMB $0xa // ishst") }
func (m *arm) loadFlag(arg string, r reg) { m.emit("MOVBU %s(FP), %s", arg, m.regs[r]) }
func (m *arm) add(n int, r reg)           { m.emit("ADD $%d, %s", n, m.regs[r]) }

func (m *arm) addReg(from, to reg, shift int) {
	m.emit("ADD %s<<%d, %s", m.regs[from], shift, m.regs[to])
}

func (m *arm) jumpIfZero(r reg, label string) { m.emit("CBZ %s, %s", m.regs[r], label) }

func (m *arm) jumpIf(cond string, a, b reg, label string) {
	m.emit("CMP %s, %s", m.regs[b], m.regs[a])
	m.emit("B%s %s", cond, label)
}

func (m *arm) jumpIfShort(bytes int, label string) {
	m.emit("ADD $%d, %s, %s", bytes, m.regs[rAt], m.regs[rTemp])
	m.jumpIf("GT", rTemp, rTo, label)
}

// address relies on the vectors of one buffer being visited in order.
func (m *arm) address(p place) string {
	if p.offset == 0 {
		m.emit("ADD %s, %s, R%d", m.regs[rAt], m.regs[p.base], rAddress)
	}
	return fmt.Sprintf("%d(R%d)", p.offset, rAddress)
}

var armMoves = map[int]string{1: "MOVBU", 2: "MOVHU", 4: "FMOVS", 8: "FMOVD", 16: "FMOVQ"}

func (m *arm) load(p place, v int) {
	if p.bytes >= 4 {
		m.emit("%s %s, F%d", armMoves[p.bytes], m.address(p), v)
		return
	}
	m.emit("%s %s, %s", armMoves[p.bytes], m.address(p), m.regs[rTemp])
	m.emit("FMOVD %s, F%d", m.regs[rTemp], v)
}

func (m *arm) store(v int, p place) {
	if p.bytes >= 4 {
		m.emit("%s F%d, %s", armMoves[p.bytes], v, m.address(p))
		return
	}
	m.emit("FMOVD F%d, %s", v, m.regs[rTemp])
	m.emit("%s %s, %s", armMoves[p.bytes], m.regs[rTemp], m.address(p))
}

func (m *arm) stream(base reg) {
	m.address(place{base: base})
	for v := 0; v < unroll; v += 2 {
		m.word(0xac000000, v<<15|(v+1)<<10|rAddress<<5|v, fmt.Sprintf("stnp q%d, q%d, [x%d, #%d]", v, v+1, rAddress, v*m.vector))
	}
}

func (m *arm) widen(e elem, p place, v int) {
	m.load(p, v)
	if e.name == "Float16" {
		m.unary("fcvtl2", v+unroll, v)
		m.unary("fcvtl", v, v)
		return
	}
	m.bitwise("VAND", v+unroll, v, m.constant(upperHalf))
	m.emit("VSHL $16, V%d.S4, V%[1]d.S4", v)
}

func (m *arm) narrow(e elem, v int, exact bool) {
	if e.name == "Float16" {
		m.unary("fcvtn", v, v)
		m.unary("fcvtn2", v, v+unroll)
		return
	}
	if !exact {
		m.roundBFloat16(e, v)
	}
	m.emit("VTRN2 V%d.H8, V%d.H8, V%[2]d.H8", v+unroll, v)
}

func (m *arm) roundBFloat16(e elem, v int) {
	lanes := elem{size: 4}
	for _, part := range e.parts(v) {
		m.emit("VUSHR $16, V%d.S4, V%d.S4", part, vTemp)
		m.bitwise("VAND", vTemp, vTemp, m.constant(twice))
		m.binary("add", lanes, part, part, m.constant(underHalf))
		m.binary("add", lanes, part, part, vTemp)
	}
}

func (m *arm) apply(e elem, op string, operand, acc int) {
	mnemonic := map[string]string{"Sum": "add", "Prod": "mul", "Min": "min", "Max": "max", "Div": "div"}[op]
	sign, greater := "s", "cmgt"
	if e.unsigned {
		sign, greater = "u", "cmhi"
	}
	switch {
	case e.float:
		m.binary("f"+mnemonic, e, acc, acc, operand)
	case op == "And" || op == "Or" || op == "Xor":
		m.bitwise(map[string]string{"And": "VAND", "Or": "VORR", "Xor": "VEOR"}[op], acc, acc, operand)
	case op == "Prod" && e.size == 8:
		for lane := range 2 { // NEON has no 64-bit product
			m.emit("VMOV V%d.D[%d], R14", acc, lane)
			m.emit("VMOV V%d.D[%d], R15", operand, lane)
			m.emit("MUL R15, R14")
			m.emit("VMOV R14, V%d.D[%d]", acc, lane)
		}
	case op == "Sum" || op == "Prod":
		m.binary(mnemonic, e, acc, acc, operand)
	case e.size < 8:
		m.binary(sign+mnemonic, e, acc, acc, operand)
	default:
		m.binary(greater, e, vTemp, acc, operand)
		m.bitwise(map[string]string{"Min": "VBIT", "Max": "VBIF"}[op], acc, operand, vTemp)
	}
}

func (m *arm) canonicalNaN(e elem, v int) {
	m.binary("fcmeq", e, vTemp, v, v)
	m.bitwise("VBIF", v, m.constant(e.nan()), vTemp)
}

func (m *arm) jumpIfHuge(e elem, vs []int, label string) {
	for _, v := range vs {
		m.fill(e.largest, vTemp)
		m.binary("facge", e, vTemp, vTemp, v)
		m.unary("uminv", vTemp, vTemp)
		m.emit("FMOVD F%d, %s", vTemp, m.regs[rTemp])
		m.jumpIfZero(rTemp, label)
	}
}

func (m *arm) broadcast(e elem, float64At string, v int) {
	m.emit("FMOVD %s, F%d", float64At, v)
	if e.double() {
		m.emit("VDUP V%d.D[0], V%[1]d.D2", v)
		return
	}
	m.emit("FCVTDS F%d, F%[1]d", v)
	m.emit("VDUP V%d.S[0], V%[1]d.S4", v)
}
