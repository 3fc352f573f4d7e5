package ptx_test

import (
	"fmt"
	"maps"
	"regexp"
	"strconv"
	"strings"
)

// A program is one decoded entry point.
type program struct {
	code           []instruction
	registers      int
	params, shared []span
	maxThreads     int
}

// An operand is its register's value, if it has one, plus a constant.
type operand struct {
	register int // 0 for none
	width    int
	constant uint64
}

// Every thread starts with these registers set.
const (
	tid = 1 + iota
	ctaid
	nctaid
	firstDeclared
)

type instruction struct {
	text     string
	name     string // the opcode's first word
	guard    operand
	runsIf   uint64 // the guard's value
	dst, src []operand
	compute  arithmetic

	address operand
	space   string
	size    int // of each word that is accessed
	target  int
}

// A scope holds what names mean: registers, labels, and the addresses of variables.
type scope map[string]operand

var (
	variableForm = regexp.MustCompile(`^\.(global|shared|param) \.align (\d+) \.b(\d+) (\w+)(?:\[(\d+)\])?;?$`)
	entryForm    = regexp.MustCompile(`(?s)\.visible \.entry (\w+)\((.*?)\)\n\.maxntid (\d+)\n[^{]*\{\n(.*?)\n\}\n`)
	accessForm   = regexp.MustCompile(`^(?:ld|st|atom)(?:\.volatile)?\.(global|shared|param)(\.cas)?(?:\.v([24]))?\.[bu](8|16|32|64)$`)
)

// declare adds a variable to those of its space. Spaces lie far apart, so that no address is valid in two.
func (s scope) declare(line string, others []span) []span {
	m := variableForm.FindStringSubmatch(line)
	require(m != nil, "unknown declaration")
	address := map[string]uint64{"param": 1 << 20, "shared": 2 << 20, "global": 3 << 32}[m[1]] + uint64(len(others)<<16+number(m[2]))
	s[m[4]] = operand{constant: address}
	return append(others, span{address: address, data: make([]byte, number(m[3])/8*max(1, number(m[5])))})
}

func number(digits string) int {
	n, _ := strconv.Atoi(digits)
	return n
}

// decode takes a match of entryForm, and adds to the scope.
func (s scope) decode(entry []string) *program {
	p := &program{registers: firstDeclared, params: s.declare(entry[2], nil), maxThreads: number(entry[3])}
	maps.Copy(s, scope{"%tid.x": {tid, 32, 0}, "%ctaid.x": {ctaid, 32, 0}, "%nctaid.x": {nctaid, 32, 0}})
	for line := range strings.Lines(entry[4]) {
		line = strings.TrimSuffix(strings.TrimSpace(line), ";")
		switch words := strings.Fields(line); {
		case words[0] == ".reg":
			s[words[2]] = operand{register: p.registers, width: widthOf(words[1][1:])}
			p.registers++
		case words[0] == ".shared":
			p.shared = s.declare(line, p.shared)
		case strings.HasSuffix(line, ":"):
			s[line[:len(line)-1]] = operand{constant: uint64(len(p.code))}
		default:
			p.code = append(p.code, instruction{text: line})
		}
	}
	for i := range p.code {
		s.decodeInstruction(&p.code[i])
	}
	return p
}

func (s scope) decodeInstruction(in *instruction) {
	defer explain(func() string { return in.text })
	words := strings.FieldsFunc(in.text, func(r rune) bool { return strings.ContainsRune(" ,{}[]", r) })
	if guard, ok := strings.CutPrefix(words[0], "@"); ok {
		guard, negated := strings.CutPrefix(guard, "!")
		in.guard, in.runsIf = s.operand(guard, 1, false), bit(!negated)
		words = words[1:]
	}
	opcode, args := words[0], words[1:]
	in.name, _, _ = strings.Cut(opcode, ".")
	switch m := accessForm.FindStringSubmatch(opcode); {
	case opcode == "ret", opcode == "membar.gl", opcode == "bar.sync" && args[0] == "0":
	case opcode == "bra":
		in.target = int(s.operand(args[0], 64, false).constant)
	case m != nil:
		require((in.name == "atom") == (m[2] != "") && (in.name == "ld" || m[1] != "param"), "unknown instruction")
		in.space, in.size = m[1], number(m[4])/8
		s.decodeAccess(in, args, max(1, number(m[3])))
	default:
		var widths []int
		in.compute, widths = arithmeticOf(opcode)
		require(len(args) == len(widths), "wrong number of operands")
		for i, arg := range args {
			in.src = append(in.src, s.operand(arg, widths[i], false))
		}
		in.dst, in.src = in.src[:1], in.src[1:]
	}
	for _, o := range in.dst {
		require(o.register >= firstDeclared, "the destination is not a register")
	}
}

func (s scope) decodeAccess(in *instruction, args []string, words int) {
	results, inputs := words, 0
	switch in.name {
	case "st":
		results, inputs = 0, words
	case "atom":
		inputs = 2
	}
	require(len(args) == results+1+inputs, "wrong number of operands")
	for i, arg := range args {
		switch {
		case i < results:
			in.dst = append(in.dst, s.operand(arg, 8*in.size, in.name != "atom"))
		case i > results:
			in.src = append(in.src, s.operand(arg, 8*in.size, in.name != "atom"))
		default:
			base, offset, _ := strings.Cut(arg, "+")
			in.address = s.operand(base, 64, false)
			in.address.constant += uint64(number(offset))
		}
	}
}

func (s scope) operand(text string, width int, mayBeWider bool) operand {
	if o, ok := s[text]; ok {
		require(o.register == 0 || o.width == width || mayBeWider && o.width > width, "a register has the wrong width")
		return o
	}
	if digits, ok := strings.CutPrefix(text, "0f"); ok {
		text = "0x" + digits
	}
	v, err := strconv.ParseUint(text, 0, width)
	require(err == nil, "an operand is neither declared nor a constant that fits")
	return operand{constant: v}
}

// A fault ends a launch. It travels as a panic, to keep the interpreter short.
type fault string

func (f fault) Error() string { return string(f) }

func require(ok bool, otherwise fault) {
	if !ok {
		panic(otherwise)
	}
}

// explain, when deferred, adds a place to a fault.
func explain(where func() string) {
	if r := recover(); r != nil {
		if f, ok := r.(fault); ok {
			r = fault(fmt.Sprintf("%s: %s", where(), f))
		}
		panic(r)
	}
}
