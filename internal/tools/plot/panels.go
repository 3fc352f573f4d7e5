package plot

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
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

func (l Lines) draw(c *canvas) {
	all := shown(slices.Concat(l.Series...))
	if len(all) == 0 {
		c.frame(l.Title, l.Label, linearAxis(1))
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
	c.frame(l.Title, l.Label, y)

	first := math.Floor(all[0].power())
	span := max(math.Ceil(all[len(all)-1].power())-first, 1)
	x := func(power float64) float64 { return left + (power-first)/span*(right-left) }
	for power := first; power <= first+span; power += math.Ceil(span / 6) {
		c.printf(`<path d="M%.1f %gV%g" stroke="%s"/>`, x(power), top, bottom, grid)
		c.centred(x(power), bottom+17, faint, human.Size(1<<int(power)).String())
	}
	c.centred((left+right)/2, bottom+36, faint, "message size")

	for i, series := range l.Series {
		var path strings.Builder
		for _, p := range shown(series) {
			fmt.Fprintf(&path, "%.1f,%.1f ", x(p.power()), y.at(p.Value))
			c.printf(`<circle cx="%.1f" cy="%.1f" r="2.5" fill="%s"/>`, x(p.power()), y.at(p.Value), palette[i%len(palette)])
		}
		c.printf(`<polyline points="%s" %s/>`, &path, stroke(i))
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

func (b Bars) draw(c *canvas) {
	bars := slices.DeleteFunc(slices.Clone(b.Bars), func(bar Bar) bool { return !drawable(bar.Ratio) })
	most := max(b.Most, 1)
	for _, bar := range bars {
		most = max(most, bar.Ratio)
	}
	y := linearAxis(most * 1.08) // room for the label on top
	c.frame(b.Title, b.Label, y)
	pitch := (right - left) / float64(max(len(bars), 1))
	for i, bar := range bars {
		x, width, colour := left+(float64(i)+0.5)*pitch, min(pitch*0.6, 48), palette[0]
		if bar.Ratio < 1 {
			colour = palette[1]
		}
		c.printf(`<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" fill="%s"/>`,
			x-width/2, y.at(bar.Ratio), width, bottom-y.at(bar.Ratio), colour)
		c.text(x, y.at(max(bar.Ratio, 1))-6, ink, `text-anchor="middle" font-weight="bold"`, fmt.Sprintf("%.2f×", bar.Ratio))
		c.centred(x, bottom+16, ink, bar.Name)
		for line, note := range bar.Notes {
			c.text(x, bottom+31+13*float64(line), faint, `text-anchor="middle" font-size="10"`, note)
		}
	}
	c.printf(`<path d="M%g %.1fH%g" stroke="%s" stroke-dasharray="4 3"/>`, left, y.at(1), right, ink)
}
