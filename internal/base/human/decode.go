package human

import (
	"io"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/runes"
	"golang.org/x/text/transform"
)

// Decode reads UTF-8, UTF-16 with a byte-order mark, or Latin-1, and gives UTF-8.
// html/charset would judge by the first kilobyte, and garble UTF-8 that comes later.
func Decode(r io.Reader) io.Reader {
	notUTF8 := runes.Predicate(func(c rune) bool { return c == utf8.RuneError })
	return transform.NewReader(r, transform.Chain(unicode.BOMOverride(transform.Nop), runes.If(notUTF8, charmap.Windows1252.NewDecoder(), nil)))
}
