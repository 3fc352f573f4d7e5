// Package ptx writes the GPU's kernels, as text that the CUDA driver compiles. They
// follow the rules of package reduce, and give the same bits.
package ptx

import "github.com/weftccl/weft/internal/base/reduce"

// MaxSources is the most operands that one launch reads.
const MaxSources = 16

// Routine is what a launch does.
type Routine uint8

// The routines. Each stores its result in To and, unless that is zero, in Out.
const (
	Copy   Routine = iota // From[0], whatever its type
	Fold                  // as reduce.Kernel.Fold
	Mean                  // as reduce.Kernel.Mean
	Scale                 // as reduce.Scaler.Scale, by Weights[0]
	Poison                // bytes of 0xFF, and only if the word at Select is not 0

	// Listed makes the copy that the [Listing] at From[0] describes, of up to Bytes. It has one version, and no To.
	Listed
)

// Operand is an address in two versions, between which a launch's Select picks.
type Operand [2]uintptr

// Work is one launch.
type Work struct {
	Routine Routine
	Type    reduce.Type
	Op      reduce.Op
	Bytes   int

	To, Out Operand
	From    []Operand
	Weights []float64
	Divisor float64

	// Select is 0, or the address of a 32-bit word that the kernel reads when it runs. Where
	// that holds 0 or 1 it picks that version of every operand, and otherwise the kernel does
	// nothing. Without a Select, and for Poison, it is the first version. If the word changes
	// while the kernel runs, each part of the result follows either value.
	Select uintptr
}
