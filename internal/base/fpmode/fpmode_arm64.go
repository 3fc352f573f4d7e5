package fpmode

const standard, flags = 0, 0

// Unusual has each way in which a mode can differ from the default, for tests.
var Unusual = map[string]Mode{
	"flush to zero":    1 << 24,
	"round up":         1 << 22,
	"round down":       2 << 22,
	"round to zero":    3 << 22,
	"default NaN":      1 << 25,
	"alternative half": 1 << 26,
}

func get() Mode
func set(m Mode)
