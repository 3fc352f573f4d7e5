package ptx

import "unsafe"

// meanVectors stores the vectors' means if none has overflowed, and otherwise redoes them element by element.
func (e *entry) meanVectors(accesses []access, end, stride string) {
	means := e.weightedMeans(accesses, e.firstPass(), func(string) {})
	fine := e.inRange(means[0])
	for _, v := range means[1:] {
		e.set(fine, "and.pred", fine, e.inRange(v))
	}
	e.when(fine, func() { e.store(accesses, means) })
	e.when(e.value(predicate, "not.pred", fine), func() {
		vector := e.op(64, "mov.b", accesses[0].at)
		stop := e.op(64, "min.u", end, e.op(64, "add.u", accesses[len(accesses)-1].at, 1))
		e.each(vector, stop, stride, func() {
			at := e.op(64, "mov.b", vector)
			e.each(at, e.op(64, "add.u", vector, vectorBytes), e.size, func() { e.element(at) })
		})
	})
}

// meanElement redoes a mean that overflows with the second pass's weights, and clamps it if its operands are finite.
func (e *entry) meanElement(accesses []access) {
	pass, again := e.firstPass(), e.test(32, "eq.u", 0, 1)
	var mean, finite string
	e.repeat(func() string {
		finite = e.test(32, "eq.u", 0, 0)
		mean = e.weightedMeans(accesses, pass, func(x string) { e.set(finite, "and.pred", finite, e.inRange(x)) })[0]
		e.update(64, "add.u", pass, unsafe.Sizeof(weighting{}))
		e.set(again, "not.pred", e.value(predicate, "or.pred", again, e.inRange(mean)))
		return again
	})
	tooLarge := e.test(e.width, "gt.f", e.op(e.width, "abs.f", mean), e.largest())
	clamped := e.op(e.width, "copysign.f", mean, e.largest())
	e.store(accesses, []string{e.op(e.width, "selp.b", clamped, mean, e.value(predicate, "and.pred", finite, tooLarge))})
}

// weightedMeans takes the address of a weighting, and shows every operand to inspect.
func (e *entry) weightedMeans(accesses []access, pass string, inspect func(x string)) []string {
	totals := e.fold(accesses, func(source string, lanes []string) {
		weight := e.field(e.width, e.indexed(pass, source), unsafe.Offsetof(weighting{}.weights))
		for i, x := range lanes {
			inspect(x)
			lanes[i] = e.op(e.width, "mul.rn.f", weight, x)
		}
	})
	divisor := e.field(e.width, pass, unsafe.Offsetof(weighting{}.divisor))
	for _, total := range totals {
		e.update(e.width, "div.rn.f", total, divisor)
	}
	return totals
}

func (e *entry) firstPass() string {
	return e.op(64, "add.u", e.base, unsafe.Offsetof(parameter{}.passes))
}

func (e *entry) largest() string {
	return e.field(e.width, parameterName, unsafe.Offsetof(parameter{}.largest))
}

// inRange does not hold for a NaN.
func (e *entry) inRange(x string) string {
	return e.test(e.width, "le.f", e.op(e.width, "abs.f", x), e.largest())
}
