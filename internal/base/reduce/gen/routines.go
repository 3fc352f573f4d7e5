package main

import "fmt"

const cacheLine = 64

// A routine is one assembly function, for any machine.
type routine struct {
	name, signature string
	frame           int // bytes of arguments and results
	elem            elem
	smallest        int  // the shortest step, in bytes; 0 is a whole vector
	long            bool // its loop is long for every type, so it prefetches
	quickExit       bool // short calls matter, so they take as few jumps as can be

	enter, step, finish func(w writer)
	handOver            func(w writer) // rewrites the arguments to describe what is left
}

// A writer writes one routine, and knows which of its loops it is in.
type writer struct {
	machine
	s              *listing
	elem           elem
	long           bool // see hint
	vectors, bytes int  // in a step, and in each of those vectors
}

// write lays out a loop for each length of step, from a block down.
func (r routine) write(m machine) {
	s := m.spec()
	w := writer{machine: m, s: s, elem: r.elem, long: r.long || r.elem.half()}
	fmt.Fprintf(&s.text, "\nTEXT ·%s%s(SB), NOSPLIT, $0-%d\n", s.name, r.name, r.frame)
	r.enter(w)
	m.enter(r.elem)

	steps := []int{unroll * s.vector}
	if s.rest == "" {
		steps = append(steps, s.vector)
		if r.smallest != 0 && r.smallest < 8 {
			steps = append(steps, 8)
		}
		if r.smallest != 0 {
			steps = append(steps, r.smallest)
		}
		if r.quickExit {
			m.jumpIfShort(s.vector, "step8")
		}
	}
	exit := func() {
		r.finish(w)
		m.leave()
		s.emit("RET")
	}
	for i, bytes := range steps {
		w.vectors = max(1, bytes/s.vector)
		w.bytes = min(bytes, s.vector)
		next := "done"
		if i+1 < len(steps) {
			next = fmt.Sprint("step", steps[i+1])
		}
		s.label(w.local("step"))
		m.jumpIfShort(bytes, next)
		r.step(w)
		m.add(bytes, rAt)
		m.jumpIf("NE", rAt, rTo, w.local("step"))
		switch {
		case next == "done":
		case r.quickExit:
			exit()
		default:
			s.emit("JMP done")
		}
	}

	s.label("done")
	if s.rest != "" {
		r.handOver(w)
		s.emit("JMP ·%s%s(SB)", s.rest, r.name)
		return
	}
	exit()
}

func pair(e elem, op string) routine {
	args := map[reg]string{rOut: "dst+0", rA: "a+8", rB: "b+16"}
	return routine{
		name: "Pair" + op + e.name, signature: "(dst, a, b unsafe.Pointer, bytes int)",
		frame: 32, elem: e, smallest: e.size, quickExit: true,
		enter: func(w writer) {
			w.arg("bytes+24", rTo)
			w.move("$0", w.name(rAt))
			for _, r := range []reg{rOut, rA, rB} {
				w.arg(args[r], r)
			}
		},
		step: func(w writer) {
			w.begin(rA)
			w.combine(op, rB)
			w.pack(op)
			w.hint(rOut)
			w.storeAll(rOut)
		},
		handOver: func(w writer) {
			// Only x86 hands over.
			w.jumpIfZero(rAt, "rest")
			for _, r := range []reg{rOut, rA, rB} {
				w.s.emit("ADDQ %s, %s(FP)", w.name(rAt), args[r])
			}
			w.s.emit("SUBQ %s, bytes+24(FP)", w.name(rAt))
			w.s.label("rest")
		},
		finish: func(writer) {},
	}
}

func fold(e elem, op string) routine {
	return routine{
		name:      "Fold" + op + e.name,
		signature: "(dst, out, a, b unsafe.Pointer, more []unsafe.Pointer, from, to int, stream streaming)",
		frame:     73, elem: e, smallest: e.size,
		enter: func(w writer) {
			w.commonArgs(56)
			w.arg("a+16", rA)
			w.arg("b+24", rB)
			w.listArg("more", 32)
			w.loadFlag("stream+72", rStream)
		},
		step: func(w writer) {
			w.begin(rA)
			w.combine(op, rB)
			w.eachSource(func() { w.combine(op, rSrc) })
			w.pack(op)
			w.tee()
		},
		handOver: func(w writer) { w.result("from+56") },
		finish:   writer.fenceIfStreamed,
	}
}

func copyTee(name string, source keeping) routine {
	return routine{
		name: name, signature: "(dst, out, src unsafe.Pointer, from, to int, stream bool)",
		frame: 41, elem: elems[0], smallest: 1,
		enter: func(w writer) {
			w.commonArgs(24)
			w.arg("src+16", rA)
			w.loadFlag("stream+40", rStream)
		},
		step: func(w writer) {
			w.fetch(rA, source)
			w.begin(rA)
			w.tee()
		},
		handOver: func(w writer) { w.result("from+24") },
		finish:   writer.fenceIfStreamed,
	}
}

func mean(e elem) routine {
	return routine{
		name:      "Mean" + e.name,
		signature: "(dst, out unsafe.Pointer, srcs []unsafe.Pointer, weights *float64, stride int, divisor float64, from, to int, stream bool) int",
		frame:     96, elem: e, long: true,
		enter: func(w writer) {
			w.commonArgs(64)
			w.listArg("srcs", 16)
			w.add(8, rList) // the first source starts the sum
			w.arg("weights+40", rWeights)
			w.arg("stride+48", rStride)
			w.broadcast(e, "divisor+56(FP)", vDivisor)
			w.loadFlag("stream+80", rStream)
		},
		step: func(w writer) {
			nextWeight := func() {
				w.broadcast(e, "("+w.name(rWeight)+")", vWeight)
				w.addReg(rStride, rWeight, 0)
			}
			w.move(w.name(rWeights), w.name(rWeight))
			nextWeight()
			w.move("-8("+w.name(rList)+")", w.name(rSrc))
			w.begin(rSrc)
			w.eachAccumulator(func(acc int) { w.apply(e, "Prod", vWeight, acc) })
			w.eachSource(func() {
				nextWeight()
				w.eachOperand(rSrc, func(operand, acc int) {
					w.apply(e, "Prod", vWeight, operand)
					w.apply(e, "Sum", operand, acc)
				})
			})
			var results []int
			w.eachAccumulator(func(acc int) {
				w.apply(e, "Div", vDivisor, acc)
				results = append(results, acc)
			})
			w.jumpIfHuge(e, results, "done")
			w.pack("Div")
			w.tee()
		},
		handOver: func(w writer) { w.result("from+64") },
		finish: func(w writer) {
			w.result("ret+88")
			w.fenceIfStreamed()
		},
	}
}

func (w writer) name(r reg) string        { return w.s.regs[r] }
func (w writer) move(from, to string)     { w.s.emit("%s %s, %s", w.s.move, from, to) }
func (w writer) arg(name string, r reg)   { w.move(name+"(FP)", w.name(r)) }
func (w writer) result(name string)       { w.move(w.name(rAt), name+"(FP)") }
func (w writer) local(name string) string { return fmt.Sprint(name, w.vectors*w.bytes) }
func (w writer) at(base reg, v int) place { return place{base, v * w.bytes, w.bytes} }

func (w writer) commonArgs(from int) {
	w.arg("dst+0", rDst)
	w.arg("out+8", rOut)
	w.arg(fmt.Sprint("from+", from), rAt)
	w.arg(fmt.Sprint("to+", from+8), rTo)
}

func (w writer) listArg(name string, offset int) {
	w.arg(fmt.Sprint(name, "_base+", offset), rList)
	w.arg(fmt.Sprint(name, "_len+", offset+8), rTemp)
	w.move(w.name(rList), w.name(rListEnd))
	w.addReg(rTemp, rListEnd, 3)
}

// eachSource loops over the list, with each pointer in turn in rSrc.
func (w writer) eachSource(body func()) {
	w.jumpIf("EQ", rList, rListEnd, w.local("summed"))
	w.move(w.name(rList), w.name(rNext))
	w.s.label(w.local("source"))
	w.move("("+w.name(rNext)+")", w.name(rSrc))
	body()
	w.add(8, rNext)
	w.jumpIf("NE", rNext, rListEnd, w.local("source"))
	w.s.label(w.local("summed"))
}

func (w writer) eachAccumulator(body func(acc int)) {
	for v := range w.vectors {
		for _, acc := range w.elem.parts(v) {
			body(acc)
		}
	}
}

// fetch prefetches in the loop over blocks.
func (w writer) fetch(base reg, k keeping) {
	if w.vectors == unroll {
		w.prefetch(base, k)
	}
}

// hint fetches ahead in an operand. Only the half types and Mean have loops so long that the
// processor does not look far enough by itself.
func (w writer) hint(base reg) {
	if w.long {
		w.fetch(base, allCaches)
	}
}

// read loads and widens the v-th vector of a step.
func (w writer) read(base reg, v, into int) {
	p := w.at(base, v)
	if w.elem.half() {
		w.widen(w.elem, p, into)
	} else {
		w.load(p, into)
	}
}

func (w writer) begin(base reg) {
	w.hint(base)
	for v := range w.vectors {
		w.read(base, v, v)
	}
}

func (w writer) eachOperand(base reg, body func(operand, acc int)) {
	w.hint(base)
	for v := range w.vectors {
		w.read(base, v, vOperand)
		for i, acc := range w.elem.parts(v) {
			body(w.elem.parts(vOperand)[i], acc)
		}
	}
}

func (w writer) combine(op string, base reg) {
	w.eachOperand(base, func(operand, acc int) { w.apply(w.elem, op, operand, acc) })
}

// pack leaves the result of op, as it is to be stored, in the first accumulators.
func (w writer) pack(op string) {
	if w.elem.float && op != "Div" { // Mean leaves NaN to Go
		w.eachAccumulator(func(acc int) { w.canonicalNaN(w.elem, acc) })
	}
	if w.elem.half() {
		for v := range w.vectors {
			w.narrow(w.elem, v, op == "Min" || op == "Max")
		}
	}
}

func (w writer) storeAll(base reg) {
	for v := range w.vectors {
		w.store(v, w.at(base, v))
	}
}

// tee stores to both destinations. Only blocks are streamed, since they fill
// whole cache lines.
func (w writer) tee() {
	w.jumpIfZero(rDst, w.local("second"))
	if w.vectors == unroll {
		const streamBoth = 2
		w.move(w.name(rStream), w.name(rTemp))
		w.add(-streamBoth, rTemp)
		w.jumpIfZero(rTemp, "both")
	}
	w.hint(rDst)
	w.storeAll(rDst)
	w.s.label(w.local("second"))
	if w.vectors != unroll {
		w.storeAll(rOut)
		return
	}
	w.jumpIfZero(rStream, "cached")
	w.s.emit("JMP streamed")
	w.s.label("both")
	w.stream(rDst)
	w.s.label("streamed")
	w.stream(rOut)
	w.s.emit("JMP stored")
	w.s.label("cached")
	w.fetch(rOut, allCaches) // stores that miss the nearest cache wait for each other
	w.storeAll(rOut)
	w.s.label("stored")
}

func (w writer) fenceIfStreamed() {
	w.jumpIfZero(rStream, "fenced")
	w.fence()
	w.s.label("fenced")
}
