// Package human writes numbers, names and tables for people to read, and reads
// sizes and text as people write them.
package human

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
)

// Number prints a value to some significant digits, with no exponent.
func Number(value float64, digits int) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', digits, 64), 64) // it reads its own output
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// GBs prints a bandwidth, without its unit, to five significant digits.
func GBs(gbs float64) string { return Number(gbs, 5) }

// Duration prints a time to three significant digits.
func Duration(d time.Duration) string {
	unit := time.Nanosecond
	for d.Abs()/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}

// Spans shortens a list of numbers, as in "0-3,8,7-4".
func Spans(numbers []int) string { return spans(numbers, ",", 8) }

// Ranks puts sorted ranks into words, such as "rank 3" or "ranks 1, 4-7".
func Ranks(ranks []int) string {
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	return "ranks " + spans(ranks, ", ", 32)
}

// spans writes four or more numbers that count up or down as a range. What does
// not fit in the limit of items is only counted.
func spans(numbers []int, separator string, limit int) string {
	var items []string
	for len(numbers) > 0 && len(items) < limit {
		n := 1
		for n < len(numbers) && numbers[n] == numbers[0]+n*cmp.Or(cmp.Compare(numbers[1], numbers[0]), 1) {
			n++
		}
		item := strconv.Itoa(numbers[0])
		if n >= 4 {
			item += "-" + strconv.Itoa(numbers[n-1])
			numbers = numbers[n-1:]
		}
		items = append(items, item)
		numbers = numbers[1:]
	}
	if len(numbers) > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(items, separator), len(numbers))
	}
	return strings.Join(items, separator)
}

// Printable replaces control characters, so that text from a file cannot send
// escape sequences to a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// Clip shortens text to at most limit bytes, which end in "..." if any are left out.
func Clip(text string, limit int) string {
	const mark = "..."
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit-len(mark)], "") + mark
}

// Count writes a number with its noun, as in "1 GPU" and "8 GPUs".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Section writes a heading and its lines, whose tabs become columns, if there are any.
func Section(out *bytes.Buffer, heading string, lines []string) {
	if len(lines) == 0 {
		return
	}
	var table bytes.Buffer
	columns := tabwriter.NewWriter(&table, 0, 0, 2, ' ', 0)
	fmt.Fprintln(columns, strings.Join(lines, "\n"))
	_ = columns.Flush() // a Buffer takes every write
	fmt.Fprintf(out, "\n%s\n", heading)
	for line := range strings.Lines(table.String()) {
		fmt.Fprintf(out, "  %s\n", strings.TrimRight(line, " \n"))
	}
}
