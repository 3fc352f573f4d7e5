package transport

// MaxWorkers is the most threads that share one connection's work.
const MaxWorkers = 16

// Sharer is a Conn that may have workers: see [Link.Workers].
type Sharer interface {
	// HasWorkers reports whether both ends can spare some. The answer never changes.
	HasWorkers() bool

	// Share does some work on so many bytes, and returns when it is done. Where it can, it
	// gives each worker the bytes that it would carry of a message of that length.
	Share(work Work, bytes int)
}

// Work is a computation on a range of bytes, such as a sum.
type Work interface {
	// Do computes one chunk, which starts at a multiple of 4096. Several may
	// run at once, each with its own number below MaxWorkers.
	Do(chunk, from, to int)
}
