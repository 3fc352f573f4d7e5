package ptx

import (
	"fmt"
	"strings"
	"unsafe"
)

// An entry writes the loops around a kernel's arithmetic. A thread reads all the sources of
// an element before it stores any result, which lets a destination be a source.
type entry struct {
	*kernel
	*writer
	width int // of a lane's register

	// These are registers. The first two hold addresses in the parameter.
	base, operands string
}

// An access is what one instruction loads or stores.
type access struct {
	at    string // its offset in every operand
	guard string // a predicate, with its @, or nothing
	words int
	size  int // of a word
}

func (e *entry) write() {
	var p parameter
	e.base = e.op(64, "mov.u", parameterName)
	e.operands = e.op(64, "add.u", e.base, e.value(64, "mul.wide.u32", e.version(), unsafe.Sizeof(p.versions[0])))
	e.update(64, "add.u", e.operands, unsafe.Offsetof(p.versions))
	thread := e.op(32, "mad.lo.u", e.op(32, "mov.u", "%ctaid.x"), blockThreads, e.op(32, "mov.u", "%tid.x"))
	threads := e.op(32, "mul.lo.u", e.op(32, "mov.u", "%nctaid.x"), blockThreads)
	times := func(x string, n int) string { return e.value(64, "mul.wide.u32", x, n) }
	head := e.field(64, parameterName, unsafe.Offsetof(p.head))
	body := e.field(64, parameterName, unsafe.Offsetof(p.body))

	at, end := e.op(64, "add.u", head, times(thread, vectorBytes)), e.op(64, "add.u", head, body)
	stride := times(threads, vectorBytes)
	e.each(at, end, times(threads, vectorBytes*e.vectors), func() { e.wholeVectors(at, end, stride) })

	size := e.size * e.parts
	edge := times(thread, size)
	e.each(edge, e.field(64, parameterName, unsafe.Offsetof(p.edges)), times(threads, size), func() {
		e.element(e.op(64, "selp.b", edge, e.op(64, "add.u", edge, body), e.test(64, "lt.u", edge, head)))
	})
	e.line("ret")
}

// wholeVectors does the vectors from at that lie stride apart, up to end.
func (e *entry) wholeVectors(at, end, stride string) {
	accesses := []access{{at: at, words: vectorBytes * 8 / e.width, size: e.width / 8}}
	for len(accesses) < e.vectors {
		next := accesses[len(accesses)-1]
		next.at = e.op(64, "add.u", next.at, stride)
		next.guard = "@" + e.test(64, "lt.u", next.at, end) + " "
		accesses = append(accesses, next)
	}
	if e.mean {
		e.meanVectors(accesses, end, stride)
		return
	}
	e.store(accesses, e.fold(accesses, nil))
}

// element does the one at an offset.
func (e *entry) element(at string) {
	accesses := []access{{at: at, words: 1, size: e.size}}
	if e.parts == 2 {
		accesses = append(accesses, access{at: e.op(64, "add.u", at, e.size), words: 1, size: e.size})
	}
	if e.mean {
		e.meanElement(accesses)
		return
	}
	e.store(accesses, e.fold(accesses, nil))
}

// fold returns the total of every lane. Unless it is nil, weigh changes a source's lanes first.
func (e *entry) fold(accesses []access, weigh func(source string, lanes []string)) []string {
	totals := make([]string, len(accesses)*accesses[0].words*e.lanesIn(accesses[0]))
	for i := range totals {
		totals[i] = e.op(e.width, "mov.b", hex(e.identity))
	}
	if e.isPoison() {
		return totals
	}
	source := e.op(32, "mov.b", 0)
	e.repeat(func() string {
		lanes := e.load(accesses, e.field(64, e.indexed(e.operands, source), unsafe.Offsetof(operands{}.from)))
		if weigh != nil {
			weigh(source, lanes)
		}
		first := e.test(32, "eq.u", source, 0)
		for i := 0; i < len(lanes); i += e.parts {
			e.combine(e.writer, totals[i:], lanes[i:], first)
		}
		e.update(32, "add.u", source, 1)
		return e.test(32, "lt.u", source, e.field(32, parameterName, unsafe.Offsetof(parameter{}.sources)))
	})
	return totals
}

// indexed moves an address in the parameter on by so many fields.
func (e *entry) indexed(base, index string) string {
	return e.value(64, "mad.wide.u32", index, 8, base)
}

// lanesIn returns the number in a word.
func (e *entry) lanesIn(a access) int {
	if e.bitwise {
		return 1
	}
	return a.size / e.size
}

// load returns the widened lanes of one operand. The loads are volatile
// because the memory may be a peer's or the host's, and so not coherent with the cache.
func (e *entry) load(accesses []access, operand string) (lanes []string) {
	var words []string
	for _, a := range accesses {
		for range a.words {
			if a.guard == "" {
				words = append(words, e.register(e.width))
			} else {
				words = append(words, e.op(e.width, "mov.b", 0))
			}
		}
		e.line("%sld.volatile.global%s %s, [%s]", a.guard, a.shape(), list(words[len(words)-a.words:]), e.op(64, "add.u", operand, a.at))
	}
	n := e.lanesIn(accesses[0])
	for _, word := range words {
		for i := range n {
			lane := word
			if n > 1 {
				lane = e.op(32, "prmt.b", word, 0, hex(0x4444&^ones(4*e.size)|0x3210>>(4*i*e.size)&ones(4*e.size)))
			}
			lanes = append(lanes, e.widen(e.writer, lane))
		}
	}
	return lanes
}

// store narrows the lanes, and writes them to both destinations.
func (e *entry) store(accesses []access, lanes []string) {
	var words []string
	n := e.lanesIn(accesses[0])
	for i, lane := range lanes {
		lane = e.narrow(e.writer, lane)
		if i%n == 0 {
			words = append(words, lane)
			continue
		}
		// The bytes of the word so far, and then the lane's.
		kept := 4 * (i % n) * e.size
		words[i/n] = e.op(32, "prmt.b", words[i/n], lane, hex((0x3210&ones(kept)|0x7654<<kept)&0xffff))
	}
	storeTo := func(operand string) {
		for i, a := range accesses {
			e.line("%sst.global%s [%s], %s", a.guard, a.shape(), e.op(64, "add.u", operand, a.at), list(words[i*a.words:][:a.words]))
		}
	}
	storeTo(e.field(64, e.operands, unsafe.Offsetof(operands{}.to)))
	out := e.field(64, e.operands, unsafe.Offsetof(operands{}.out))
	e.when(e.test(64, "ne.u", out, 0), func() { storeTo(out) })
}

func (a access) shape() string {
	if a.words == 1 {
		return fmt.Sprint(".u", 8*a.size)
	}
	return fmt.Sprintf(".v%d.u%d", a.words, 8*a.size)
}

func list(registers []string) string {
	if len(registers) == 1 {
		return registers[0]
	}
	return "{" + strings.Join(registers, ", ") + "}"
}
