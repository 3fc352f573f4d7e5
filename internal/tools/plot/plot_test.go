package plot

import (
	"bytes"
	"encoding/xml"
	"math"
	"slices"
	"testing"
)

type drawing struct {
	Texts  []string `xml:"text"`
	Panels []struct {
		Dots []struct {
			X float64 `xml:"cx,attr"`
			Y float64 `xml:"cy,attr"`
		} `xml:"circle"`
		Bars []struct {
			Height float64 `xml:"height,attr"`
		} `xml:"rect"`
	} `xml:"g"`
}

func parse(t *testing.T, chart Chart) (d drawing) {
	t.Helper()
	svg := chart.SVG()
	if err := xml.Unmarshal(svg, &d); err != nil || bytes.Contains(svg, []byte("NaN")) || bytes.Contains(svg, []byte("Inf")) {
		t.Fatalf("bad SVG (%v):\n%s", err, svg)
	}
	return d
}

func TestTextStaysText(t *testing.T) {
	const text = `</text><a href="x">&%d`
	if d := parse(t, Chart{Title: text, Subtitle: text, Legend: []string{text}}); !slices.Equal(d.Texts, []string{text, text, text}) {
		t.Errorf("texts = %q", d.Texts)
	}
}

func TestLogScales(t *testing.T) {
	d := parse(t, Chart{Panels: []Panel{Lines{Log: true, Series: [][]Point{{{1024, 100}, {1, 1}, {32, 10}}}}}})
	want := [][2]float64{{left, bottom}, {(left + right) / 2, (top + bottom) / 2}, {right, top}}
	for i, w := range want {
		if dot := d.Panels[0].Dots[i]; dot.X != w[0] || dot.Y != w[1] {
			t.Errorf("point %d is at %v, want %v", i, dot, w)
		}
	}
}

func TestBarsAreToScale(t *testing.T) {
	d := parse(t, Chart{Panels: []Panel{Bars{Bars: []Bar{{Ratio: 0.5}, {Ratio: math.NaN()}, {Ratio: 2}}}}})
	if bars := d.Panels[0].Bars; len(bars) != 2 || bars[1].Height != 4*bars[0].Height {
		t.Errorf("bars = %v, want two, one 4 times the other", bars)
	}
}

func TestOddSeries(t *testing.T) {
	for _, points := range [][]Point{nil, {{0, 1}}, {{8, 0}}, {{8, math.Inf(1)}, {8, math.NaN()}, {8, 10}}} {
		for _, log := range []bool{false, true} {
			for _, dot := range parse(t, Chart{Panels: []Panel{Lines{Log: log, Series: [][]Point{points}}}}).Panels[0].Dots {
				if dot.X < left || dot.X > right || dot.Y < top || dot.Y > bottom {
					t.Errorf("%v: a point at %v is outside the panel", points, dot)
				}
			}
		}
	}
}
