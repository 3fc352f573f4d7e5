// Package human writes numbers, names and tables for people to read.
package human

import (
	"bytes"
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

// Spans shortens numbers that count up or down, as in "0-3,8,7-5".
func Spans(numbers []int) string {
	var spans []string
	for i := 0; i < len(numbers); {
		end := i + 1
		if end < len(numbers) && (numbers[end] == numbers[i]+1 || numbers[end] == numbers[i]-1) {
			for step := numbers[end] - numbers[i]; end < len(numbers) && numbers[end] == numbers[end-1]+step; {
				end++
			}
			spans = append(spans, fmt.Sprintf("%d-%d", numbers[i], numbers[end-1]))
		} else {
			spans = append(spans, strconv.Itoa(numbers[i]))
		}
		i = end
	}
	const most = 8
	if len(spans) > most {
		return fmt.Sprintf("%s,... (%d)", strings.Join(spans[:most/2], ","), len(numbers))
	}
	return strings.Join(spans, ",")
}

// Printable keeps text from a file from steering a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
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
