package transport

// Queue is a first-in, first-out list of requests that allocates nothing.
// A request can be in one queue at a time. The zero value is empty.
type Queue struct {
	head, tail *Request
}

// Push adds r at the back.
func (q *Queue) Push(r *Request) {
	r.next = nil
	if q.head == nil {
		q.head = r
	} else {
		q.tail.next = r
	}
	q.tail = r
}

// Front returns the oldest request, or nil if there is none.
func (q *Queue) Front() *Request { return q.head }

// Pop removes and returns the oldest request, or nil if there is none.
func (q *Queue) Pop() *Request {
	r := q.head
	if r != nil {
		q.head = r.next
		r.next = nil
	}
	return r
}
