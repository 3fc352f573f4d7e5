package graph

import (
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"strings"
)

// maxCPUs bounds a CPU mask, at eight times what Linux can be built for.
const maxCPUs = 1 << 16

// parseMask reads a CPU mask: words of 32 bits in hex, the highest first.
func parseMask(text string) (cpus []int) {
	var digits strings.Builder
	for word := range strings.SplitSeq(strings.ToLower(text), ",") {
		fmt.Fprintf(&digits, "%08s", strings.TrimPrefix(strings.TrimSpace(word), "0x"))
		if digits.Len() > maxCPUs/4 {
			return nil
		}
	}
	mask, ok := new(big.Int).SetString("0"+digits.String(), 16) // the zero rules out a sign
	for cpu := 0; ok && cpu < mask.BitLen(); cpu++ {
		if mask.Bit(cpu) == 1 {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

func formatMask(cpus []int) string {
	words := make([]uint32, slices.Max(append([]int{0}, cpus...))/32+1)
	for _, cpu := range cpus {
		words[cpu/32] |= 1 << (cpu % 32)
	}
	var text []string
	for _, word := range slices.Backward(words) {
		text = append(text, fmt.Sprintf("%08x", word))
	}
	return strings.Join(text, ",")
}

// parseList reads a list of CPUs such as "0-3,8".
func parseList(text string) []int {
	var cpus []int
	for span := range strings.SplitSeq(text, ",") {
		from, to, isSpan := strings.Cut(span, "-")
		if !isSpan {
			to = from
		}
		first, errFirst := strconv.Atoi(from)
		last, errLast := strconv.Atoi(to)
		if errFirst != nil || errLast != nil || last >= maxCPUs || len(cpus) > maxCPUs {
			return nil
		}
		for cpu := first; cpu <= last; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}
