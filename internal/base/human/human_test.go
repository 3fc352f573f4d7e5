package human

import (
	"math"
	"testing"
	"time"
)

func TestFormats(t *testing.T) {
	for _, c := range [][2]string{
		{Number(1234567, 3), "1230000"},
		{Number(0.000012345, 2), "0.000012"},
		{GBs(0.1 + 23.075), "23.175"},
		{Duration(999), "999ns"},
		{Duration(-1234567 * time.Microsecond), "-1.23s"},
		{Duration(math.MaxInt64), "2561111h6m40s"},
		{Spans([]int{0, 1, 2, 3, 8, 7, 6, 5, 10, 11, 11}), "0-3,8-5,10,11,11"},
		{Spans([]int{0, 2, 4, 6, 8, 10, 12, 14, 16}), "0,2,4,6,8,10,12,14 and 1 more"},
		{Ranks([]int{3}), "rank 3"},
		{Ranks([]int{1, 2, 3}), "ranks 1, 2, 3"},
		{Ranks([]int{0, 2, 3, 4, 5, 9, 1000}), "ranks 0, 2-5, 9, 1000"},
		{Printable("é\x1b[2J\n"), "é\ufffd[2J\ufffd"},
		{Count(1, "GPU") + ", " + Count(0, "port"), "1 GPU, 0 ports"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func TestClip(t *testing.T) {
	for text, want := range map[string]string{"12345678": "12345678", "123456789": "12345...", "1234éééé": "1234..."} {
		if got := Clip(text, 8); got != want {
			t.Errorf("%q gave %q, want %q", text, got, want)
		}
	}
}
