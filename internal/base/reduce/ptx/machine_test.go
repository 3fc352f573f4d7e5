package ptx_test

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// A machine interprets PTX from its text alone. It changes between the threads of the whole grid at
// random, at every load from global memory and every fence. Its memory is sequentially consistent,
// so it does not notice a missing fence.
type machine struct {
	random    *rand.Rand
	entries   map[string]string
	programs  map[string]*program
	names     scope
	variables []span // the module's, which last from one launch to the next

	// These belong to one launch.
	*program
	global []span
	ready  []*thread
	steps  int
	spare  [][]register
}

// A span is memory that a kernel may access.
type span struct {
	address uint64
	data    []byte
	written []bool // nil where all bytes have a value
}

type register struct {
	value uint64
	set   bool
}

type block struct {
	index, live int
	shared      []span
	waiting     []*thread
}

type thread struct {
	block     *block
	index, pc int
	registers []register
}

// maxSteps is far more instructions than any launch in these tests needs.
const maxSteps = 1 << 25

func newMachine(module string) *machine {
	m := &machine{random: rand.New(rand.NewPCG(1, 2)), entries: map[string]string{}, programs: map[string]*program{}, names: scope{}}
	for i, part := range strings.Split(module, ".visible") {
		if i > 0 {
			name, _, _ := strings.Cut(strings.TrimPrefix(part, " .entry "), "(")
			m.entries[name] = ".visible" + part
			continue
		}
		for line := range strings.Lines(part) {
			if strings.HasPrefix(line, ".global") {
				m.variables = m.names.declare(strings.TrimSpace(line), m.variables)
			}
		}
	}
	return m
}

func (m *machine) launch(name string, blocks, threads int, params []byte, memory []span) (err error) {
	defer func() {
		if r := recover(); r != nil {
			f, ok := r.(fault)
			if !ok {
				panic(r)
			}
			err = fmt.Errorf("%s: %w", name, f)
		}
	}()
	if m.programs[name] == nil {
		entry := entryForm.FindStringSubmatch(m.entries[name])
		require(entry != nil, "unknown entry")
		m.programs[name] = maps.Clone(m.names).decode(entry)
	}
	if m.program != m.programs[name] {
		m.program, m.spare = m.programs[name], nil
	}
	require(blocks > 0 && threads > 0 && threads <= m.maxThreads && len(params) == len(m.params[0].data), "the launch does not fit the entry")
	copy(m.params[0].data, params)
	m.global = slices.Concat(memory, m.variables)
	m.ready, m.steps = m.ready[:0], 0
	for i := range blocks {
		m.addBlock(i, threads)
	}
	var t *thread
	defer explain(func() string {
		return fmt.Sprintf("thread %d of block %d: %s", t.index, t.block.index, m.code[t.pc-1].text)
	})
	for len(m.ready) > 0 {
		i, last := m.random.IntN(len(m.ready)), len(m.ready)-1
		t, m.ready[i] = m.ready[i], m.ready[last]
		m.ready = m.ready[:last]
		if t.registers == nil {
			m.start(t, blocks)
		}
		m.run(t)
		if b := t.block; len(b.waiting) == b.live {
			m.ready, b.waiting = append(m.ready, b.waiting...), b.waiting[:0]
		}
	}
	return nil
}

func (m *machine) addBlock(index, threads int) {
	b := &block{index: index, live: threads}
	for _, s := range m.shared {
		b.shared = append(b.shared, span{s.address, make([]byte, len(s.data)), make([]bool, len(s.data))})
	}
	all := make([]thread, threads)
	for i := range all {
		all[i] = thread{block: b, index: i}
		m.ready = append(m.ready, &all[i])
	}
}

func (m *machine) start(t *thread, blocks int) {
	if last := len(m.spare) - 1; last >= 0 {
		t.registers, m.spare = m.spare[last], m.spare[:last]
		clear(t.registers)
	} else {
		t.registers = make([]register, m.registers)
	}
	for r, v := range [...]int{tid: t.index, ctaid: t.block.index, nctaid: blocks} {
		t.registers[r] = register{uint64(v), true}
	}
}

func (t *thread) read(o operand) uint64 {
	r := t.registers[o.register]
	require(r.set, "read of an unset register")
	return r.value + o.constant
}

func (t *thread) write(o operand, v uint64) {
	t.registers[o.register] = register{v & (^uint64(0) >> (64 - o.width)), true}
}

// run returns when the thread ends, waits at a barrier, or lets another run.
func (m *machine) run(t *thread) {
	for {
		require(t.pc < len(m.code), "no ret")
		in := &m.code[t.pc]
		t.pc++
		m.steps++
		require(m.steps < maxSteps, "the kernel does not end")
		if in.guard.register != 0 && t.read(in.guard) != in.runsIf {
			continue
		}
		if in.compute != nil {
			var v [3]uint64
			for i, o := range in.src {
				v[i] = t.read(o)
			}
			t.write(in.dst[0], in.compute(v[0], v[1], v[2]))
			continue
		}
		switch b := t.block; in.name {
		case "bra":
			t.pc = in.target
		case "ret":
			b.live--
			m.spare = append(m.spare, t.registers)
			return
		case "bar":
			require(len(b.waiting) == 0 || b.waiting[0].pc == t.pc, "other threads wait at another barrier")
			b.waiting = append(b.waiting, t)
			return
		case "membar":
			m.ready = append(m.ready, t)
			return
		default:
			m.access(t, in)
			if in.space == "global" && in.name != "st" {
				m.ready = append(m.ready, t)
				return
			}
		}
	}
}

func (m *machine) access(t *thread, in *instruction) {
	spans := m.global
	switch in.space {
	case "param":
		spans = m.params
	case "shared":
		spans = t.block.shared
	}
	words := len(in.dst)
	if in.name == "st" {
		words = len(in.src)
	}
	address, size := t.read(in.address), uint64(words*in.size)
	require(address&(size-1) == 0, "misaligned access")
	i := slices.IndexFunc(spans, func(s span) bool {
		return address-s.address < uint64(len(s.data)) && address-s.address+size <= uint64(len(s.data))
	})
	require(i >= 0, "access out of bounds")
	s := &spans[i]
	at := int(address - s.address)
	switch in.name {
	case "ld":
		for i, o := range in.dst {
			t.write(o, s.load(at+i*in.size, in.size))
		}
	case "st":
		for i, o := range in.src {
			s.store(at+i*in.size, in.size, t.read(o))
		}
	case "atom":
		old := s.load(at, in.size)
		expected, replacement := t.read(in.src[0]), t.read(in.src[1])
		if old == expected {
			s.store(at, in.size, replacement)
		}
		t.write(in.dst[0], old)
	}
}

func (s *span) load(at, size int) uint64 {
	require(s.written == nil || !slices.Contains(s.written[at:at+size], false), "read of unset shared memory")
	var word [8]byte
	copy(word[:], s.data[at:at+size])
	return binary.LittleEndian.Uint64(word[:])
}

func (s *span) store(at, size int, v uint64) {
	for i := range size {
		s.data[at+i] = byte(v >> (8 * i))
		if s.written != nil {
			s.written[at+i] = true
		}
	}
}

func TestMachineFindsFaults(t *testing.T) {
	const module = `.global .align 8 .b8 g[12];
.visible .entry k(.param .align 8 .b8 p[8])
.maxntid 64
{
.reg .b32 a;
.reg .b64 b;
.reg .pred first;
.shared .align 4 .b32 s;
setp.eq.u32 first, %%tid.x, 0;
%s;
ret;
}
`
	for code, want := range map[string]string{
		"popc.b32 a, 1":                                      "unknown instruction",
		"add.u32 a, a, 1":                                    "unset register",
		"mov.b32 b, 1":                                       "wrong width",
		"mov.b32 a, 0x100000000":                             "constant that fits",
		"ld.global.b32 a, [g+2]":                             "misaligned",
		"ld.global.v2.u32 {a, a}, [g+4]":                     "misaligned",
		"ld.global.b64 b, [g+8]":                             "out of bounds",
		"ld.global.b32 a, [p]":                               "out of bounds",
		"@first bra L;\nbar.sync 0;\nL:\nbar.sync 0":         "another barrier",
		"@first st.shared.b32 [s], 1;\nld.shared.b32 a, [s]": "unset shared memory",
	} {
		err := newMachine(fmt.Sprintf(module, code)).launch("k", 2, 64, make([]byte, 8), nil)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", code, err, want)
		}
	}
}
