package view

import (
	"fmt"
	"strings"

	"github.com/weftccl/weft/internal/base/svg"
)

// Sizes in a picture, in pixels.
const (
	Margin    = 20
	Gap       = 14
	RowStep   = 30
	BoxHeight = 22
)

const rankFill, portFill = "#d6e6fb", "#fbd9a5"

// The styles of a picture's text.
var (
	Heading = svg.Style{Size: 14, Bold: true}
	Plain   = svg.Style{Size: 11}
	Faint   = svg.Style{Size: 11, Colour: svg.Grey}
)

// Picture is a canvas that is filled row by row.
type Picture struct {
	svg.Canvas
	Y int // of the next row
}

// Draw starts a picture with the plan: each channel through the first hosts, and the tables.
func (v *Plan) Draw(title string) *Picture {
	p := &Picture{Y: 28}
	p.Row(title, svg.Style{Size: 16, Bold: true})
	p.drawTable(v.hostTable())
	if len(v.Levels) > 0 {
		p.drawTable(v.levelTable())
	}
	if len(v.Shares) > 0 {
		p.drawChannels(v)
	}
	for _, t := range v.callTables() {
		p.drawTable(t)
	}
	return p
}

// Row writes a line of text.
func (p *Picture) Row(text string, style svg.Style) {
	p.Text(Margin, p.Y, text, style)
	p.Y += style.Size + 9
}

// Arrow points right along the next row.
func (p *Picture) Arrow(x, length int, overNetwork bool) {
	p.Line(svg.Grey, 1.2, overNetwork, "M%d %dh%d", x, p.Y, length)
	p.Line(svg.Grey, 1.2, false, "M%d %dl-5 -3m5 3l-5 3", x+length, p.Y)
}

func (p *Picture) drawTable(t table) {
	p.Y += Gap
	p.Row(t.title, Heading)
	widths := make([]int, len(t.rows[0]))
	for _, row := range t.rows {
		for i, cell := range row {
			widths[i] = max(widths[i], svg.TextWidth(cell, Plain.Size)+Gap)
		}
	}
	style := Faint
	for _, row := range t.rows {
		x := Margin
		for i, cell := range row {
			p.Text(x, p.Y, cell, style)
			x += widths[i]
		}
		p.Y += 18
		style = Plain
	}
}

func (p *Picture) drawChannels(v *Plan) {
	const left, rankWidth, arrowWidth = Margin + 50, 56, 50
	portWidth := 80
	for _, h := range v.shown() {
		portWidth = max(portWidth, svg.TextWidth(h.Name, Faint.Size)-rankWidth)
		for _, c := range h.Channels {
			portWidth = max(portWidth, svg.TextWidth(strings.Join(c.Ports, "+"), Heading.Size))
		}
	}
	hostStep := rankWidth + portWidth + arrowWidth
	p.Y += Gap
	p.Row(channelsTitle, Heading)
	for i, h := range v.shown() {
		p.Text(left+i*hostStep, p.Y, h.Name, Faint)
	}
	for channel := range v.Shares {
		p.Y += RowStep
		p.Text(Margin, p.Y, v.share(channel), Plain)
		for i, h := range v.shown() {
			x, c := left+i*hostStep, h.Channels[channel]
			p.Box(x, p.Y, rankWidth, BoxHeight, rankFill, fmt.Sprint(c.Owner), "")
			p.Box(x+rankWidth, p.Y, portWidth, BoxHeight, portFill, strings.Join(c.Ports, "+"), "")
			if i+1 < len(v.Layout) {
				p.Arrow(x+rankWidth+portWidth, arrowWidth, true)
			}
		}
	}
	p.Y += RowStep
}
