package human

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Size is a number of bytes. A *Size is a command-line flag value.
type Size int

// ParseSize reads a whole number with an optional K, M or G, which are powers of
// 1024 and may be followed by B or iB. Case, spaces and quotes make no difference.
func ParseSize(text string) (Size, error) {
	upper := strings.ToUpper(strings.Trim(text, "\"' \t\r\n\u00a0"))
	digits := strings.TrimRight(upper, "KMGIB ")
	n, err := strconv.Atoi(digits)
	unit := strings.TrimSpace(upper[len(digits):])
	shift, known := map[string]int{
		"": 0, "B": 0, "K": 10, "KB": 10, "KIB": 10, "M": 20, "MB": 20, "MIB": 20, "G": 30, "GB": 30, "GIB": 30,
	}[unit]
	// The headroom lets callers multiply a size by a small factor.
	if err != nil || !known || n < 0 || n > math.MaxInt>>(shift+16) {
		return 0, fmt.Errorf("%q is not a size: want bytes as in 8, 64K, 16M or 1G", text)
	}
	return Size(n << shift), nil
}

// String gives the size in the largest unit that divides it, as in "64 KiB".
func (s Size) String() string {
	n := int(s)
	unit := "B"
	for _, larger := range []string{"KiB", "MiB", "GiB"} {
		if n == 0 || n%1024 != 0 {
			break
		}
		n /= 1024
		unit = larger
	}
	return strconv.Itoa(n) + " " + unit
}

func (s *Size) Set(text string) (err error) {
	*s, err = ParseSize(text)
	return err
}

func (*Size) Type() string { return "size" }

// SizeList is a flag value: sizes with commas between them.
type SizeList []Size

func (l *SizeList) Set(text string) error {
	*l = nil
	for field := range strings.SplitSeq(text, ",") {
		size, err := ParseSize(field)
		if err != nil {
			return err
		}
		*l = append(*l, size)
	}
	return nil
}

func (l SizeList) String() string {
	texts := make([]string, len(l))
	for i, size := range l {
		texts[i] = strings.ReplaceAll(size.String(), " ", "")
	}
	return strings.Join(texts, ",")
}

func (*SizeList) Type() string { return "sizes" }
