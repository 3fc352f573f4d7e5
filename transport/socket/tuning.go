package socket

import "github.com/weftccl/weft/internal/base/tuning"

// The optimizations that a benchmark can turn off.
var (
	useCoalescing    = canCoalesce && tuning.Coalesce.On()
	useDelayedReads  = tuning.DelayReads.On()
	useJoinedHeader  = tuning.JoinHeader.On()
	useReadAhead     = tuning.ReadAhead.On()
	useVmsplice      = tuning.Vmsplice.On()
	useStreamEachWay = tuning.StreamEachWay.On()
	useReno          = tuning.Reno.On()

	// Without it, loopback is encrypted or checksummed as a network is.
	usePlainInHost = tuning.PlainInHost.On()
)
