// Package tuning names the optimizations that weft would be correct without, so
// that BenchmarkTuning in bench/compare shows what each one gains. One that gains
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
	// The engine and the shared region.
	AdaptiveSpin  Switch = "AdaptiveSpin"
	PartnerSpin   Switch = "PartnerSpin"
	SameCoreSpin  Switch = "SameCoreSpin"
	PreferredCPU  Switch = "PreferredCPU"
	InlineRepeat  Switch = "InlineRepeat"
	EarlyMode     Switch = "EarlyMode"
	PrefetchSlot  Switch = "PrefetchSlot"
	BatchSlotWait Switch = "BatchSlotWait"
	CopyOnce      Switch = "CopyOnce"
	StreamStores  Switch = "StreamStores"
	StreamToPeer  Switch = "StreamToPeer"

	// The planner.
	GroupByCore  Switch = "GroupByCore"
	Leaders      Switch = "Leaders"
	LongRunAhead Switch = "LongRunAhead"
	Swap         Switch = "Swap"

	// The socket transport.
	Coalesce      Switch = "Coalesce"
	DelayReads    Switch = "DelayReads"
	JoinHeader    Switch = "JoinHeader"
	ReadAhead     Switch = "ReadAhead"
	Vmsplice      Switch = "Vmsplice"
	StreamEachWay Switch = "StreamEachWay"
	Reno          Switch = "Reno"
	PlainInHost   Switch = "PlainInHost"

	// The shm transport.
	ShmPrefetch     Switch = "ShmPrefetch"
	ShmStreamStores Switch = "ShmStreamStores"
	ShmRouteTiming  Switch = "ShmRouteTiming"

	// PlainStore is too short for a branch, so the build tag noPlainStore turns it off.
	PlainStore Switch = "PlainStore"
)

var off string

// On reports whether the optimization is in use. Ask during set-up, not in each call.
func (s Switch) On() bool { return string(s) != off }
