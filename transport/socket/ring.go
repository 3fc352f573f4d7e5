package socket

// ring is a queue that grows as needed and then allocates nothing.
type ring[T any] struct {
	items      []T // its length is a power of two
	start, len int
}

func (r *ring[T]) at(i int) *T { return &r.items[(r.start+i)&(len(r.items)-1)] }

func (r *ring[T]) push(item T) {
	if r.len == len(r.items) {
		grown := make([]T, max(4, 2*r.len))
		for i := range r.len {
			grown[i] = *r.at(i)
		}
		r.items, r.start = grown, 0
	}
	*r.at(r.len) = item
	r.len++
}

func (r *ring[T]) pop() {
	var zero T
	*r.at(0) = zero
	r.start = (r.start + 1) & (len(r.items) - 1)
	r.len--
}

// truncate keeps the oldest n items.
func (r *ring[T]) truncate(n int) {
	var zero T
	for ; r.len > n; r.len-- {
		*r.at(r.len - 1) = zero
	}
}
