package plot

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/svg"
)

// Lines plots values against message size. Values that are not positive are left out.
type Lines struct {
	Title, Label string
	Log          bool
	Series       [][]Point
}

// Point is a value at a message size.
type Point struct {
	Size  human.Size
	Value float64
}

func (p Point) power() float64 { return math.Log2(float64(max(p.Size, 1))) }

func (l Lines) draw(c *svg.Canvas) {
	all := shown(slices.Concat(l.Series...))
	if len(all) == 0 {
		drawFrame(c, l.Title, l.Label, linearAxis(1))
		return
	}
	least, most := math.Inf(1), 0.0
	for _, p := range all {
		least, most = min(least, p.Value), max(most, p.Value)
	}
	y := linearAxis(most)
	if l.Log {
		y = logAxis(least, most)
	}
	drawFrame(c, l.Title, l.Label, y)

	first := math.Floor(all[0].power())
	span := max(math.Ceil(all[len(all)-1].power())-first, 1)
	x := func(power float64) float64 { return left + (power-first)/span*(right-left) }
	for power := first; power <= first+span; power += math.Ceil(span / 6) {
		c.Line(gridColour, 1, false, "M%.1f %dV%d", x(power), top, bottom)
		c.Text(int(x(power)), bottom+13, human.Size(1<<int(power)).String(), axisText)
	}
	c.Text((left+right)/2, bottom+32, "message size", axisText)

	for i, series := range l.Series {
		var path strings.Builder
		for _, p := range shown(series) {
			fmt.Fprintf(&path, "%.1f,%.1f ", x(p.power()), y.at(p.Value))
			c.Printf(`<circle cx="%.1f" cy="%.1f" r="2.5" fill="%s"/>`, x(p.power()), y.at(p.Value), palette[i%len(palette)])
		}
		c.Printf(`<polyline points="%s" %s/>`, &path, stroke(i))
	}
}

// shown returns the points that can be drawn, by size.
func shown(points []Point) []Point {
	points = slices.DeleteFunc(slices.Clone(points), func(p Point) bool { return !drawable(p.Value) })
	slices.SortStableFunc(points, func(a, b Point) int { return cmp.Compare(a.Size, b.Size) })
	return points
}

// Bars shows ratios against a line at 1.
type Bars struct {
	Title, Label string
	Bars         []Bar
	// Most is the least height of the axis, so that panels can share a scale.
	Most float64
}

// Bar is one ratio, with up to two lines of notes under its name.
type Bar struct {
	Name  string
	Notes []string
	Ratio float64
}

func (b Bars) draw(c *svg.Canvas) {
	bars := slices.DeleteFunc(slices.Clone(b.Bars), func(bar Bar) bool { return !drawable(bar.Ratio) })
	most := max(b.Most, 1)
	for _, bar := range bars {
		most = max(most, bar.Ratio)
	}
	y := linearAxis(most * 1.08) // room for the label on top
	drawFrame(c, b.Title, b.Label, y)
	pitch := (right - left) / float64(max(len(bars), 1))
	width := min(pitch*0.6, 48)
	for i, bar := range bars {
		x := left + (float64(i)+0.5)*pitch
		colour := palette[0]
		if bar.Ratio < 1 {
			colour = palette[1]
		}
		c.Printf(`<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" fill="%s"/>`,
			x-width/2, y.at(bar.Ratio), width, bottom-y.at(bar.Ratio), colour)
		c.Text(int(x), int(y.at(max(bar.Ratio, 1)))-10, fmt.Sprintf("%.2f×", bar.Ratio), svg.Style{Size: 12, Anchor: "middle", Bold: true})
		c.Text(int(x), bottom+12, bar.Name, svg.Style{Size: 12, Anchor: "middle"})
		for line, note := range bar.Notes {
			c.Text(int(x), bottom+28+13*line, note, svg.Style{Size: 10, Colour: svg.Grey, Anchor: "middle"})
		}
	}
	c.Line(svg.Ink, 1, true, "M%d %.1fH%d", left, y.at(1), right)
}
