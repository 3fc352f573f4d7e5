package sched

// The star algorithms pass everything through the root, or rank 0. They send
// the fewest messages, which is what counts when ranks outnumber cores.

func (b *builder) starReduce() {
	if b.rank != b.root {
		b.send(b.root, src, part(0))
		b.round++
		return
	}
	operands := b.collect(src, part(0))
	b.round++
	b.combine(dst, none, part(0), operands...)
}

func (b *builder) starBroadcast() {
	if b.rank != b.root {
		b.recv(b.root, dst, part(0))
		return
	}
	for rank := range b.others {
		b.send(rank, dst, part(0))
	}
}

func (b *builder) starAllReduce() {
	b.starReduce()
	b.starBroadcast()
}

func (b *builder) starGather() {
	if b.rank != b.root {
		b.send(b.root, src, part(0))
		return
	}
	for rank := range b.others {
		b.recv(rank, dst.at(rank), part(0))
	}
	b.deliverOwn(dst.at(b.rank), src)
}

func (b *builder) starScatter() {
	if b.rank != b.root {
		b.recv(b.root, dst, part(0))
		return
	}
	for rank := range b.others {
		b.send(rank, src.at(rank), part(0))
	}
	b.deliverOwn(dst, src.at(b.rank))
}

// starGatherRows takes one round to bring every rank's Src, of width segments,
// to rank 0's scratch, where it returns the first of n rows.
func (b *builder) starGatherRows(width int) Ref {
	rows := b.scratch(width)
	for i := range width {
		b.copy(rows.at(i), part(0), src.at(i))
	}
	if b.rank != 0 {
		b.sendBlocks(0, rows, width)
	} else {
		for rank := range b.others {
			b.recvBlocks(rank, b.scratch(width), width)
		}
	}
	b.round++
	return rows
}

// starSpreadRows gives each rank the n segments of Dst that row lays out in
// rank 0's scratch.
func (b *builder) starSpreadRows(row func(rank int) Ref) {
	var mine Ref
	if b.rank != 0 {
		mine = b.scratch(b.n)
		b.recvBlocks(0, mine, b.n)
	} else {
		for rank := range b.others {
			b.sendBlocks(rank, row(rank), b.n)
		}
		mine = row(0)
	}
	b.round++
	for i := range b.n {
		b.deliver(dst.at(i), part(0), mine.at(i))
	}
}

func (b *builder) starAllGather() {
	rows := b.starGatherRows(1)
	b.starSpreadRows(func(int) Ref { return rows })
}

func (b *builder) starAllToAll() {
	rows := b.starGatherRows(b.n)
	b.starSpreadRows(func(to int) Ref {
		column := b.scratch(b.n)
		for from := range b.n {
			b.copy(column.at(from), part(0), rows.at(from*b.n+to))
		}
		return column
	})
}

func (b *builder) starReduceScatter() {
	rows := b.starGatherRows(b.n)
	if b.rank != 0 {
		b.recv(0, dst, part(0))
		return
	}
	column := func(to int) []Ref {
		operands := make([]Ref, b.n)
		for from := range operands {
			operands[from] = rows.at(from*b.n + to)
		}
		return operands
	}
	for rank := range b.others {
		b.combine(rows.at(rank), none, part(0), column(rank)...)
		b.send(rank, rows.at(rank), part(0))
	}
	b.deliver(dst, part(0), column(0)...)
}
