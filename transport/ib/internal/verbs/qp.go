package verbs

import (
	"encoding/binary"
	"runtime"
	"unsafe"

	"github.com/weftccl/weft/internal/host/dl"
)

// PostBatch is the most work requests that go to the adapter in one call.
const PostBatch = 16

// QP is a reliable-connection queue pair. One goroutine uses it at a time.
type QP struct {
	Num       uint32
	MaxInline int // longest write that the work request itself can carry

	lib                *Library
	qp                 uintptr
	postSend, postRecv uintptr
	queued             int

	// C is given addresses inside this pinned struct, so calls allocate nothing.
	pin   runtime.Pinner
	args  [3]uintptr
	bad   uintptr
	sends [PostBatch]sendWR
	sges  [PostBatch]sge
	recvs [PostBatch]recvWR
}

// QPConfig describes the near end of a queue pair.
type QPConfig struct {
	CQ                   *CQ
	Port, PKeyIndex      int
	SendDepth, RecvDepth int
	Inline               int  // a wish: an adapter that refuses it gets none
	Readable             bool // the far end may read as well as write
}

// NewQP makes a queue pair that is ready for PostReceives and Connect.
func (d *Device) NewQP(cfg QPConfig) (*QP, error) {
	l := d.lib
	attr := &qpInitAttr{sendCQ: cfg.CQ.cq, recvCQ: cfg.CQ.cq, qpType: qptRC, cap: qpCap{
		maxSendWR: uint32(cfg.SendDepth), maxRecvWR: uint32(cfg.RecvDepth),
		maxSendSGE: 1, maxRecvSGE: 1, maxInlineData: uint32(cfg.Inline),
	}}
	qp, err := l.create("ibv_create_qp", d.pd, uintptr(unsafe.Pointer(attr)))
	if err != nil && cfg.Inline > 0 {
		cfg.Inline /= 4
		return d.NewQP(cfg)
	}
	if err != nil {
		return nil, err
	}
	q := &QP{
		Num: *dl.At[uint32](qp, qpQPNum), MaxInline: min(cfg.Inline, int(attr.cap.maxInlineData)),
		lib: l, qp: qp,
		postSend: *dl.At[uintptr](d.context, contextPostSend), postRecv: *dl.At[uintptr](d.context, contextPostRecv),
	}
	q.pin.Pin(q)
	access := uint32(accessRemoteWrite)
	if cfg.Readable {
		access |= accessRemoteRead
	}
	err = q.modify("INIT", qpPkeyIndex|qpPort|qpAccessFlags, &qpAttr{
		qpState: qpsInit, pkeyIndex: uint16(cfg.PKeyIndex), portNum: uint8(cfg.Port), qpAccessFlags: access,
	})
	if err != nil {
		q.Close()
		return nil, err
	}
	return q, nil
}

// Peer describes the far end of a queue pair and the way there.
type Peer struct {
	QPNum          uint32
	Route          Route
	MTU            uint32 // as in PortAttr
	SendPSN        uint32 // first packet number in each direction
	RecvPSN        uint32
	Timeout, Retry int // 4.096 µs << Timeout for each of 1 + Retry tries
}

// ECE returns the options that a new queue pair offers or, after SetECE and Connect,
// those that it has accepted. Old libraries and most adapters have none.
func (q *QP) ECE() ECE {
	ece := new(ECE)
	if q.lib.funcs["ibv_query_ece"] == 0 || q.lib.do("ibv_query_ece", q.qp, uintptr(unsafe.Pointer(ece))) != nil || ece.Options == 0 {
		return ECE{}
	}
	return *ece
}

// SetECE asks the next Connect for the options. It is for a queue pair that offers some.
func (q *QP) SetECE(ece ECE) error {
	return q.lib.do("ibv_set_ece", q.qp, uintptr(unsafe.Pointer(&ece)))
}

// Connect makes q ready to send. ETIMEDOUT means that the peer's address did not resolve.
func (q *QP) Connect(p Peer) error {
	const (
		psnMask    = 1<<24 - 1
		rnrTimer   = 12 // 0.64 ms
		rnrForEver = 7
	)
	err := q.modify("RTR", qpAV|qpPathMTU|qpDestQPN|qpRQPSN|qpMaxDestRdAtomic|qpMinRNRTimer, &qpAttr{
		qpState: qpsRTR, ahAttr: p.Route, pathMTU: p.MTU, destQPNum: p.QPNum, rqPSN: p.RecvPSN & psnMask,
		maxDestRdAtomic: 1, minRNRTimer: rnrTimer,
	})
	if err != nil {
		return err
	}
	return q.modify("RTS", qpTimeout|qpRetryCnt|qpRNRRetry|qpSQPSN|qpMaxQPRdAtomic, &qpAttr{
		qpState: qpsRTS, timeout: uint8(p.Timeout), retryCnt: uint8(p.Retry), rnrRetry: rnrForEver,
		sqPSN: p.SendPSN & psnMask, maxRdAtomic: 1,
	})
}

func (q *QP) modify(state string, mask uintptr, attr *qpAttr) error {
	return check("ibv_modify_qp to "+state, q.lib.call("ibv_modify_qp", q.qp, uintptr(unsafe.Pointer(attr)), mask|qpState))
}

// Write is one RDMA write, or read.
type Write struct {
	ID       uint64
	Src      []byte // registered under LKey
	LKey     uint32
	Addr     uint64
	RKey     uint32
	Imm      uint32
	WithImm  bool // it takes a receive at the far end, which completes with Imm
	Signaled bool // it completes at the near end even if it succeeds
	NoInline bool // the CPU must not read Src
	Read     bool // it goes the other way, and fills Src
}

// Queue adds w to the batch that Flush posts. A full batch is posted at once.
func (q *QP) Queue(w *Write) error {
	wr, s := &q.sends[q.queued], &q.sges[q.queued]
	// Field by field, since clearing the whole would touch a second cache line.
	wr.wrID = w.ID
	wr.remoteAddr, wr.rkey = w.Addr, w.RKey
	wr.opcode = wrRDMAWrite
	wr.next = 0
	wr.sendFlags = 0
	wr.numSGE = 0
	// An element of length 0 means 2 GiB to some adapters, so send none.
	if len(w.Src) > 0 {
		*s = sge{addr: uintptr(unsafe.Pointer(&w.Src[0])), length: uint32(len(w.Src)), lkey: w.LKey}
		wr.sgList, wr.numSGE = uintptr(unsafe.Pointer(s)), 1
		if len(w.Src) <= q.MaxInline && !w.NoInline && !w.Read {
			wr.sendFlags = sendInline
		}
	}
	if w.Read {
		wr.opcode = wrRDMARead
	}
	if w.WithImm {
		wr.opcode = wrRDMAWriteWithImm
		binary.BigEndian.PutUint32(wr.immData[:], w.Imm)
	}
	if w.Signaled {
		wr.sendFlags |= sendSignaled
	}
	if q.queued > 0 {
		q.sends[q.queued-1].next = uintptr(unsafe.Pointer(wr))
	}
	q.queued++
	if q.queued == PostBatch {
		return q.Flush()
	}
	return nil
}

// Flush posts the queued writes with one call.
func (q *QP) Flush() error {
	if q.queued == 0 {
		return nil
	}
	q.queued = 0
	q.args = [3]uintptr{q.qp, uintptr(unsafe.Pointer(&q.sends)), uintptr(unsafe.Pointer(&q.bad))}
	return check("ibv_post_send", dl.Call(q.postSend, q.args[:]...))
}

// PostReceives posts PostBatch receives without buffers, which is all that
// writes with immediate data need. Their completions carry id.
func (q *QP) PostReceives(id uint64) error {
	for i := range q.recvs {
		q.recvs[i].wrID = id
		if i > 0 {
			q.recvs[i-1].next = uintptr(unsafe.Pointer(&q.recvs[i]))
		}
	}
	q.args = [3]uintptr{q.qp, uintptr(unsafe.Pointer(&q.recvs)), uintptr(unsafe.Pointer(&q.bad))}
	return check("ibv_post_recv", dl.Call(q.postRecv, q.args[:]...))
}

// Close destroys the queue pair. The adapter touches no memory for it afterwards.
func (q *QP) Close() error {
	defer q.pin.Unpin()
	return q.lib.do("ibv_destroy_qp", q.qp)
}
