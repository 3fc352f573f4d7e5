package ptx

import (
	"fmt"
	"strings"
	"unsafe"
)

const parameterName = "work"

// header asks for no more than every GPU that CUDA 12 supports has. Left to unroll
// loops, the compiler takes longer and gains nothing.
const header = `.version 6.0
.target sm_50
.address_size 64
.pragma "nounroll";
`

// Entries returns the names of the module's kernels.
func Entries() []string {
	names := make([]string, len(kernels))
	for i, k := range kernels {
		names[i] = "weft_" + k.name
	}
	return names
}

// Module returns the text of every kernel.
func Module() string {
	var text strings.Builder
	text.WriteString(header + slotsDeclaration)
	for i, name := range Entries() {
		e := entry{kernel: kernels[i], writer: new(writer), width: registerWidth(kernels[i].size)}
		if i == listedEntry {
			e.writeListed()
		} else {
			e.write()
		}
		fmt.Fprintf(&text, "\n.visible .entry %s(.param .align 8 .b8 %s[%d])\n.maxntid %d\n.minnctapersm 2\n{\n%s}\n",
			name, parameterName, unsafe.Sizeof(parameter{}), blockThreads, e.text.String())
	}
	return text.String()
}
