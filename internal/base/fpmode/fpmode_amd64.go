package fpmode

const (
	standard = 0x1f80 // every exception masked
	flags    = 0x3f   // these record exceptions, and are no part of the mode
)

// Unusual has each way in which a mode can differ from the default, for tests.
var Unusual = map[string]Mode{
	"flush to zero":      standard | 1<<15,
	"denormals are zero": standard | 1<<6,
	"round down":         standard | 1<<13,
	"round up":           standard | 2<<13,
	"round to zero":      standard | 3<<13,
	"trap":               1 << 12, // on all but inexact results, which Go's runtime has too
}

func get() Mode
func set(m Mode)
