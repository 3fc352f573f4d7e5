// Package tuning names the optimizations that weft would be correct without, so
// that BenchmarkTuning in bench/ can show what each one gains. One that gains
// less than 5% on its own best case is to be deleted.
//
// They are all on, except in a binary that was linked with
//
//	-ldflags "-X github.com/weftccl/weft/internal/base/tuning.off=NAME"
package tuning

// Switch names one optimization.
type Switch string

// The switches. The code that each guards says why it helps.
const (
	AdaptiveSpin   Switch = "AdaptiveSpin"
	SameCoreSpin   Switch = "SameCoreSpin"
	InlineRepeat   Switch = "InlineRepeat"
	PrefetchSlot   Switch = "PrefetchSlot"
	StreamStores   Switch = "StreamStores"
	PreferredCPU   Switch = "PreferredCPU"
	GroupByCore    Switch = "GroupByCore"
	Leaders        Switch = "Leaders"
	LongRunAhead   Switch = "LongRunAhead"
	Swap           Switch = "Swap"
	Coalesce       Switch = "Coalesce"
	Vmsplice       Switch = "Vmsplice"
	ShmRouteTiming Switch = "ShmRouteTiming"
)

var off string

// On reports whether the optimization is in use. Ask during set-up, not in each call.
func (s Switch) On() bool { return string(s) != off }
