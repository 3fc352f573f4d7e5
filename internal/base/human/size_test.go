package human

import "testing"

func TestParse(t *testing.T) {
	for text, want := range map[string]Size{"0": 0, "8": 8, "8B": 8, "64k": 64 << 10, "128M": 128 << 20, `"1 mib"`: 1 << 20, "3GB": 3 << 30} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "M", "-1", "1.5M", "1MK", "1iB", "1T", "9999999999G"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("ParseSize(%q) = %d, want an error", text, got)
		}
	}
}

func FuzzList(f *testing.F) {
	f.Add("8,1K,1025,128MiB")
	f.Fuzz(func(t *testing.T, text string) {
		var first, second SizeList
		if first.Set(text) != nil {
			return
		}
		if err := second.Set(first.String()); err != nil || first.String() != second.String() {
			t.Errorf("%q reads as %v, which reads as %v, %v", text, first, second, err)
		}
	})
}
