package exec

// fifo is a queue that reuses its memory. Taking item i costs as much as finding it.
type fifo[T any] struct {
	items []T
	head  int
}

func (q *fifo[T]) all() []T { return q.items[q.head:] }
func (q *fifo[T]) len() int { return len(q.items) - q.head }

func (q *fifo[T]) push(item T) {
	if len(q.items) == cap(q.items) && q.head > q.len() {
		n := copy(q.items, q.all())
		clear(q.items[n:])
		q.items, q.head = q.items[:n], 0
	}
	q.items = append(q.items, item)
}

func (q *fifo[T]) take(i int) T {
	all := q.all()
	item := all[i]
	if i > 0 {
		copy(all[1:], all[:i])
	}
	var none T
	all[0] = none
	q.head++
	if q.len() == 0 {
		q.items, q.head = q.items[:0], 0
	}
	return item
}
