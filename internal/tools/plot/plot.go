// Package plot draws benchmark charts as SVG.
package plot

import (
	"fmt"
	"math"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/base/svg"
)

// A panel's size, and the margins around its plotting area.
const (
	panelWidth, panelHeight = 480, 330
	left, right             = 62, panelWidth - 22
	top, bottom             = 34, panelHeight - 56

	headHeight   = 56
	legendHeight = 20
	legendCols   = 4
)

const gridColour = "#e1e4e8"

var axisText = svg.Style{Size: 12, Colour: svg.Grey, Anchor: "middle"}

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
type Panel interface{ draw(*svg.Canvas) }

// SVG draws the chart.
func (ch Chart) SVG() []byte {
	width := panelWidth * max(len(ch.Panels), 2)
	var c svg.Canvas
	c.Reach(width-20, headHeight+bottom+36)
	c.Text(16, 20, ch.Title, svg.Style{Size: 17, Bold: true})
	c.Text(16, 41, ch.Subtitle, svg.Style{Size: 12, Colour: svg.Grey})
	for i, panel := range ch.Panels {
		c.Printf(`<g transform="translate(%d %d)">`, i*panelWidth, headHeight)
		panel.draw(&c)
		c.Printf("</g>")
	}
	for i, name := range ch.Legend {
		x := left + i%legendCols*(width-left)/legendCols
		y := headHeight + panelHeight + i/legendCols*legendHeight
		c.Printf(`<path d="M%d %dh24" %s/>`, x, y, stroke(i))
		c.Text(x+30, y, name, svg.Style{Size: 12})
	}
	return c.SVG()
}

func stroke(series int) string {
	dashes := []string{"none", "6 3", "2 3"}
	return fmt.Sprintf(`fill="none" stroke="%s" stroke-width="2" stroke-dasharray="%s"`,
		palette[series%len(palette)], dashes[series/len(palette)%len(dashes)])
}

// drawFrame draws a panel's title and its vertical axis.
func drawFrame(c *svg.Canvas, title, label string, y axis) {
	c.Text(left, top-17, title, svg.Style{Size: 14, Bold: true})
	c.Printf(`<g transform="rotate(-90)">`)
	c.Text(-(top+bottom)/2, 14, label, axisText)
	c.Printf("</g>")
	for _, tick := range y.ticks {
		c.Line(gridColour, 1, false, "M%d %.1fH%d", left, y.at(tick), right)
		c.Text(left-6, int(y.at(tick)), Number(tick), svg.Style{Size: 12, Colour: svg.Grey, Anchor: "end"})
	}
}

// axis maps values to heights.
type axis struct {
	ticks []float64
	log   bool
}

// linearAxis reaches from 0 to a round number at or above most, which is positive.
func linearAxis(most float64) axis {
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
	fraction := value / high
	if a.log {
		fraction = math.Log(value/low) / math.Log(high/low)
	}
	return bottom - fraction*(bottom-top)
}

// Number prints a value as the axes do.
func Number(value float64) string { return human.Number(value, 3) }

func drawable(value float64) bool { return value > 0 && !math.IsInf(value, 0) }
