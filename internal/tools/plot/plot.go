// Package plot draws benchmark charts as SVG.
package plot

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"math"

	"github.com/weftccl/weft/internal/base/human"
)

// A panel's size, and the margins around its plotting area.
const (
	panelWidth, panelHeight = 480.0, 330.0
	left, right             = 62.0, panelWidth - 22
	top, bottom             = 34.0, panelHeight - 56

	headHeight   = 56.0
	legendHeight = 20.0
	legendCols   = 4
)

const (
	ink   = "#1f2328"
	faint = "#59636e"
	grid  = "#e1e4e8"
)

// The Okabe-Ito colours, which colour-blind readers can tell apart.
var palette = []string{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"}

// Chart is a row of panels under a title.
type Chart struct {
	Title, Subtitle string
	Panels          []Panel
	// Legend names the series of the Lines panels, in order.
	Legend []string
}

// A Panel is [Lines] or [Bars].
type Panel interface{ draw(*canvas) }

// SVG draws the chart.
func (ch Chart) SVG() []byte {
	width := panelWidth * float64(max(len(ch.Panels), 2))
	height := headHeight + panelHeight + legendHeight*math.Ceil(float64(len(ch.Legend))/legendCols)
	var c canvas
	c.printf(`<svg xmlns="http://www.w3.org/2000/svg" width="%g" height="%g" viewBox="0 0 %[1]g %[2]g" font-family="Helvetica, Arial, sans-serif" font-size="12">`, width, height)
	c.printf(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	c.text(16, 26, ink, `font-size="17" font-weight="bold"`, ch.Title)
	c.text(16, 45, faint, "", ch.Subtitle)
	for i, panel := range ch.Panels {
		c.printf(`<g transform="translate(%g %g)">`, float64(i)*panelWidth, headHeight)
		panel.draw(&c)
		c.printf("</g>")
	}
	for i, name := range ch.Legend {
		x := left + float64(i%legendCols)*(width-left)/legendCols
		y := headHeight + panelHeight + float64(i/legendCols)*legendHeight
		c.printf(`<path d="M%.1f %.1fh24" %s/>`, x, y, stroke(i))
		c.text(x+30, y+4, ink, "", name)
	}
	c.printf("</svg>")
	return c.Bytes()
}

func stroke(series int) string {
	dashes := []string{"none", "6 3", "2 3"}
	return fmt.Sprintf(`fill="none" stroke="%s" stroke-width="2" stroke-dasharray="%s"`,
		palette[series%len(palette)], dashes[series/len(palette)%len(dashes)])
}

type canvas struct{ bytes.Buffer }

func (c *canvas) printf(format string, args ...any) { fmt.Fprintf(c, format+"\n", args...) }

func (c *canvas) text(x, y float64, colour, attributes, text string) {
	fmt.Fprintf(c, `<text x="%.1f" y="%.1f" fill="%s" %s>`, x, y, colour, attributes)
	_ = xml.EscapeText(c, []byte(text)) // a Buffer does not fail
	c.printf("</text>")
}

func (c *canvas) centred(x, y float64, colour, text string) {
	c.text(x, y, colour, `text-anchor="middle"`, text)
}

// frame draws a panel's title and its vertical axis.
func (c *canvas) frame(title, label string, y axis) {
	c.text(left, top-12, ink, `font-size="14" font-weight="bold"`, title)
	c.text(-(top+bottom)/2, 18, faint, `text-anchor="middle" transform="rotate(-90)"`, label)
	for _, tick := range y.ticks {
		c.printf(`<path d="M%g %.1fH%g" stroke="%s"/>`, left, y.at(tick), right, grid)
		c.text(left-6, y.at(tick)+4, faint, `text-anchor="end"`, Number(tick))
	}
}

// axis maps values to heights.
type axis struct {
	ticks []float64
	log   bool
}

// linearAxis reaches from 0 to a round number at or above most.
func linearAxis(most float64) axis {
	if most <= 0 {
		most = 1
	}
	step := math.Pow(10, math.Floor(math.Log10(most/6)))
	for _, factor := range []float64{1, 2, 5, 10} {
		if most <= 6*step*factor {
			step *= factor
			break
		}
	}
	var a axis
	for i := range int(math.Ceil(most/step)) + 1 {
		a.ticks = append(a.ticks, float64(i)*step)
	}
	return a
}

// logAxis spans whole decades.
func logAxis(least, most float64) axis {
	a := axis{log: true}
	first := math.Floor(math.Log10(least))
	for power := first; power <= max(first+1, math.Ceil(math.Log10(most))); power++ {
		a.ticks = append(a.ticks, math.Pow(10, power))
	}
	return a
}

func (a axis) at(value float64) float64 {
	low, high := a.ticks[0], a.ticks[len(a.ticks)-1]
	if a.log {
		value, low, high = math.Log(value), math.Log(low), math.Log(high)
	}
	return bottom - (value-low)/(high-low)*(bottom-top)
}

// Number prints a value as the axes do.
func Number(value float64) string { return human.Number(value, 3) }

func drawable(value float64) bool { return value > 0 && !math.IsInf(value, 0) }
