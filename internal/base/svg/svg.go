// Package svg is the canvas that all of weft's pictures are drawn on.
package svg

import (
	"bytes"
	"cmp"
	"fmt"
	"html"
	"unicode/utf8"

	"github.com/weftccl/weft/internal/base/human"
)

// Colours that the pictures share.
const (
	Ink   = "#1f2933"
	Grey  = "#6b7785"
	Alarm = "#d12f2f"
)

// Canvas collects the shapes of an SVG picture, and grows to hold them.
type Canvas struct {
	body          bytes.Buffer
	width, height int
}

// Style is how text is set. Size is in pixels, Colour defaults to Ink, and Anchor is SVG's.
type Style struct {
	Size   int
	Colour string
	Anchor string
	Bold   bool
}

// TextWidth overestimates a line's width in pixels, since the viewer picks the font.
func TextWidth(text string, size int) int { return utf8.RuneCountInString(text) * size * 62 / 100 }

// Reach makes sure that the picture includes a point.
func (c *Canvas) Reach(x, y int) { c.width, c.height = max(c.width, x), max(c.height, y) }

// Printf adds markup as it is. Text from users or files must go through [Canvas.Text].
func (c *Canvas) Printf(format string, args ...any) { fmt.Fprintf(&c.body, format+"\n", args...) }

// Text writes a line whose middle is at height y.
func (c *Canvas) Text(x, y int, text string, s Style) {
	weight := map[bool]string{true: ` font-weight="bold"`}[s.Bold]
	c.Printf(`<text x="%d" y="%d" font-size="%d" fill="%s" text-anchor="%s"%s>%s</text>`,
		x, y+s.Size*35/100, s.Size, cmp.Or(s.Colour, Ink), cmp.Or(s.Anchor, "start"), weight, html.EscapeString(human.Printable(text)))
	if s.Anchor == "" {
		x += TextWidth(text, s.Size) * 9 / 10
	}
	c.Reach(x, y+s.Size)
}

// Box draws a box whose left edge has its middle at x, y, with a title and perhaps a second line.
func (c *Canvas) Box(x, y, width, height int, fill, title, more string) {
	c.Printf(`<rect x="%d" y="%d" width="%d" height="%d" rx="5" fill="%s" stroke="#9aa5b1"/>`, x, y-height/2, width, height, fill)
	c.Reach(x+width, y+height/2)
	if more != "" {
		c.Text(x+width/2, y+8, shorten(more, width, 9), Style{Size: 9, Colour: Grey, Anchor: "middle"})
		y -= 6
	}
	c.Text(x+width/2, y, shorten(title, width, 11), Style{Size: 11, Anchor: "middle", Bold: true})
}

func shorten(text string, width, size int) string {
	if runes, room := []rune(text), width*100/(size*60); len(runes) > room {
		return string(runes[:max(room, 1)-1]) + "…"
	}
	return text
}

// Line draws along path data, such as "M0 0H10".
func (c *Canvas) Line(colour string, thickness float64, dashed bool, format string, args ...any) {
	dashes := map[bool]string{true: ` stroke-dasharray="5 3"`}[dashed]
	c.Printf(`<path d="%s" fill="none" stroke="%s" stroke-width="%.1f"%s/>`, fmt.Sprintf(format, args...), colour, thickness, dashes)
}

// SVG returns the finished picture.
func (c *Canvas) SVG() []byte {
	const margin = 20
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="Helvetica, Arial, sans-serif">`+"\n"+`<rect width="100%%" height="100%%" fill="white"/>`+"\n%[3]s</svg>\n",
		c.width+margin, c.height+margin, c.body.Bytes())
}
