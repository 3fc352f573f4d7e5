// Package cacheline holds the few memory operations that package atomic lacks
// and that a 100 ns exchange between cores needs.
package cacheline
