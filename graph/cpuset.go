package graph

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// maxCPUs bounds a CPU mask, at eight times what Linux can be built for.
const maxCPUs = 1 << 16

// parseMask reads a CPU mask: words of 32 bits in hex, the highest first.
func parseMask(text string) []int {
	var cpus []int
	base := 0
	for _, word := range slices.Backward(strings.Split(text, ",")) {
		word = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(word)), "0x")
		if len(word)*4+base > maxCPUs || strings.Trim(word, "0123456789abcdef") != "" {
			return nil
		}
		for i := range len(word) {
			digit := parseHex(word[len(word)-1-i:][:1], 0)
			for bit := range 4 {
				if digit>>bit&1 == 1 {
					cpus = append(cpus, base+4*i+bit)
				}
			}
		}
		base += max(32, 4*len(word))
	}
	return cpus
}

func formatMask(cpus []int) string {
	if len(cpus) == 0 {
		return "00000000"
	}
	words := make([]uint32, slices.Max(cpus)/32+1)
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
