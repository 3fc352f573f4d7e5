package verbs

import "fmt"

// Status is enum ibv_wc_status.
type Status uint32

// The statuses that callers tell apart.
const (
	Success         Status = 0
	localQPError    Status = 2
	flushed         Status = 5
	retryExceeded   Status = 12
	fatalError      Status = 19
	responseTimeout Status = 20
	generalError    Status = 21
)

var statusWords = [...]string{
	"success",
	"local length error",
	"local queue pair error",
	"local end-to-end context error",
	"local protection error: the buffer is not, or no longer, registered",
	"the queue pair has failed",
	"memory window error",
	"bad response",
	"local access error",
	"the peer found the request invalid",
	"remote access error: the peer's buffer is not, or no longer, registered",
	"remote operation error",
	"retries exceeded: the peer's port does not answer",
	"the peer was never ready to receive",
	"local domain violation",
	"invalid remote read request",
	"the peer aborted the operation",
	"invalid end-to-end context number",
	"invalid end-to-end context state",
	"fatal adapter error",
	"response timeout",
	"general error",
}

func (s Status) String() string {
	words := "unknown status"
	if int(s) < len(statusWords) {
		words = statusWords[s]
	}
	return fmt.Sprintf("%s (status %d)", words, uint32(s))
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

// EventType is enum ibv_event_type.
type EventType uint32

// The events that callers tell apart.
const (
	EventCQErr            EventType = 0
	EventDeviceFatal      EventType = 8
	eventPortActive       EventType = 9
	EventPortErr          EventType = 10
	eventLIDChange        EventType = 11
	eventPkeyChange       EventType = 12
	eventSMChange         EventType = 13
	eventClientReregister EventType = 17
	eventGIDChange        EventType = 18
)

var eventWords = [...]string{
	"completion queue error", "queue pair failed", "queue pair got an invalid request", "queue pair access error",
	"communication established", "send queue drained", "path migrated", "path migration failed",
	"adapter failed", "port is active", "port is down", "LID changed", "partition table changed",
	"subnet manager changed", "shared receive queue error", "shared receive queue low", "last work request reached",
	"subnet manager asks to register again", "GID table changed", "work queue failed", "speed changed",
}

func (e EventType) String() string {
	if int(e) < len(eventWords) {
		return eventWords[e]
	}
	return fmt.Sprintf("event %d", uint32(e))
}

// OfPort says that the event names a port.
func (e EventType) OfPort() bool {
	switch e {
	case eventPortActive, EventPortErr, eventLIDChange, eventPkeyChange, eventSMChange, eventClientReregister, eventGIDChange:
		return true
	}
	return false
}
