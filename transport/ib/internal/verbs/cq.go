package verbs

import (
	"errors"
	"runtime"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"

	"golang.org/x/sys/unix"
)

// PollBatch is the most completions that one Poll returns.
const PollBatch = 32

// CQ is a completion queue with a completion channel of its own.
// One goroutine uses it at a time.
type CQ struct {
	lib         *Library
	cq, channel uintptr
	armed       bool // an event may be waiting on the channel

	poll, notify, getEvent, ackEvents uintptr // C functions

	// C is given addresses inside this pinned struct, so calls allocate nothing.
	pin         runtime.Pinner
	args        [3]uintptr
	event       [2]uintptr
	completions [PollBatch]Completion
}

// NewCQ makes a queue with room for depth completions.
func (d *Device) NewCQ(depth int) (*CQ, error) {
	l := d.lib
	q := &CQ{
		lib: l, poll: *dl.At[uintptr](d.context, contextPollCQ), notify: *dl.At[uintptr](d.context, contextReqNotifyCQ),
		getEvent: l.funcs["ibv_get_cq_event"], ackEvents: l.funcs["ibv_ack_cq_events"],
	}
	var err error
	if q.channel, err = l.create("ibv_create_comp_channel", d.context); err != nil {
		return nil, err
	}
	if err = unix.SetNonblock(q.FD(), true); err == nil {
		q.cq, err = l.create("ibv_create_cq", d.context, uintptr(depth), 0, q.channel, 0)
	}
	if err != nil {
		l.call("ibv_destroy_comp_channel", q.channel)
		return nil, err
	}
	q.pin.Pin(q)
	return q, nil
}

// FD becomes readable at the first completion after Arm.
func (q *CQ) FD() int { return int(*dl.At[int32](q.channel, channelFD)) }

// Poll returns the next completions, which are valid until the next Poll.
func (q *CQ) Poll() ([]Completion, error) {
	q.args = [3]uintptr{q.cq, PollBatch, uintptr(unsafe.Pointer(&q.completions))}
	n := int32(dl.Call(q.poll, q.args[:]...))
	if n < 0 {
		return nil, errors.New("ibv_poll_cq failed")
	}
	return q.completions[:n], nil
}

// Arm clears the channel and asks for an event at the next completion.
// Completions that are already queued raise none, so poll once more.
func (q *CQ) Arm() error {
	for q.armed {
		q.args = [3]uintptr{q.channel, uintptr(unsafe.Pointer(&q.event[0])), uintptr(unsafe.Pointer(&q.event[1]))}
		if int32(dl.Call(q.getEvent, q.args[:]...)) != 0 {
			break
		}
		q.args = [3]uintptr{q.cq, 1}
		dl.Call(q.ackEvents, q.args[:]...)
	}
	q.armed = true
	q.args = [3]uintptr{q.cq}
	return check("ibv_req_notify_cq", dl.Call(q.notify, q.args[:]...))
}

// Close must follow the closing of the queue pairs that use q.
func (q *CQ) Close() error {
	defer q.pin.Unpin()
	return errors.Join(q.lib.do("ibv_destroy_cq", q.cq), q.lib.do("ibv_destroy_comp_channel", q.channel))
}
