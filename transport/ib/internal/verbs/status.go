package verbs

import (
	"fmt"

	"github.com/weftccl/weft/internal/host/dl"
)

// Status is enum ibv_wc_status.
type Status uint32

// The statuses that callers tell apart.
const (
	Success              Status = 0
	localQPError         Status = 2
	localProtectionError Status = 4
	flushed              Status = 5
	remoteAccessError    Status = 10
	retryExceeded        Status = 12
	fatalError           Status = 19
	responseTimeout      Status = 20
	generalError         Status = 21
)

// hints add the usual cause to the library's own words.
var hints = map[Status]string{
	localProtectionError: ": the buffer is not, or no longer, registered",
	remoteAccessError:    ": the peer's buffer is not, or no longer, registered",
	retryExceeded:        ": the peer's port does not answer",
}

// CompletionError is a completion that failed.
type CompletionError struct {
	Status Status
	text   string
}

func (e *CompletionError) Error() string { return e.text }

// Failure describes a completion whose Status is not Success.
func (q *CQ) Failure(wc *Completion) error {
	words := dl.String(q.lib.call("ibv_wc_status_str", uintptr(wc.Status))) + hints[wc.Status]
	return &CompletionError{wc.Status, fmt.Sprintf("%s (status %d, vendor code %#x)", words, wc.Status, wc.VendorErr)}
}

// OfPath says that the fault lies with the adapter or the fabric, so that the
// same write may succeed on another queue pair.
func (s Status) OfPath() bool {
	switch s {
	case localQPError, flushed, retryExceeded, fatalError, responseTimeout, generalError:
		return true
	}
	return false
}

// Values of enum ibv_event_type.
const (
	eventCQErr            = 0
	eventDeviceFatal      = 8
	eventPortActive       = 9
	eventPortErr          = 10
	eventLIDChange        = 11
	eventPkeyChange       = 12
	eventSMChange         = 13
	eventClientReregister = 17
	eventGIDChange        = 18
)

// Event is an asynchronous event of an adapter.
type Event struct {
	Text  string
	Port  int  // 0 if it concerns no one port
	Fatal bool // the queue pairs of that port, or of every port, are no good
}

func (l *Library) describe(raw *asyncEvent) Event {
	e := Event{Text: dl.String(l.call("ibv_event_type_str", uintptr(raw.eventType)))}
	switch raw.eventType {
	case eventPortActive, eventPortErr, eventLIDChange, eventPkeyChange, eventSMChange, eventClientReregister, eventGIDChange:
		e.Port = int(uint32(raw.element))
	}
	e.Fatal = raw.eventType == eventPortErr || raw.eventType == eventDeviceFatal || raw.eventType == eventCQErr
	return e
}
