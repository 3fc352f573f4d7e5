package verbs

import "structs"

// The types in this file mirror <infiniband/verbs.h> on 64-bit Linux. A test
// holds every named field to the C compiler's offset.

// PortAttr is struct ibv_port_attr as rdma-core 49 and later define it.
type PortAttr struct {
	_             structs.HostLayout
	State         uint32
	_             uint32
	ActiveMTU     uint32 // 1 to 5: 256 to 4096 bytes
	_             [2]uint32
	MaxMsgSz      uint32
	_             [2]uint32
	PkeyTblLen    uint16
	LID           uint16
	_             [7]uint8
	ActiveWidth   uint8
	ActiveSpeed   uint8
	_             uint8
	LinkLayer     uint8
	Flags         uint8
	_             uint16
	ActiveSpeedEx uint32 // 0 where the library or the kernel lacks it
}

// Values of PortAttr's fields.
const (
	PortActive        = 4
	LinkLayerEthernet = 2
	FlagGRHRequired   = 1
)

// Route is struct ibv_ah_attr: the way to the other end of a queue pair.
type Route struct {
	_            structs.HostLayout
	_            [0]uint64
	DGID         [16]byte
	_            uint32
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	_            uint8
	DLID         uint16
	SL           uint8
	_            [2]uint8
	IsGlobal     bool
	PortNum      uint8
}

// Completion is struct ibv_wc. With a Status other than Success, only WRID,
// VendorErr and QPNum mean anything.
type Completion struct {
	_         structs.HostLayout
	WRID      uint64
	Status    Status
	_         uint32
	VendorErr uint32
	_         uint32
	ImmData   [4]byte // big-endian
	QPNum     uint32
	_         [4]uint32
}

type qpCap struct {
	_                      structs.HostLayout
	maxSendWR, maxRecvWR   uint32
	maxSendSGE, maxRecvSGE uint32
	maxInlineData          uint32
}

type qpInitAttr struct {
	_              structs.HostLayout
	_              uintptr
	sendCQ, recvCQ uintptr
	_              uintptr
	cap            qpCap
	qpType         uint32
	_              uint32
}

type qpAttr struct {
	_                            structs.HostLayout
	qpState                      uint32
	_                            uint32
	pathMTU                      uint32
	_                            [2]uint32
	rqPSN, sqPSN                 uint32
	destQPNum                    uint32
	qpAccessFlags                uint32
	_                            qpCap
	ahAttr                       Route
	_                            Route
	pkeyIndex                    uint16
	_                            [4]uint8
	maxRdAtomic, maxDestRdAtomic uint8
	minRNRTimer                  uint8
	portNum                      uint8
	timeout, retryCnt, rnrRetry  uint8
	_                            [2]uint8
	_                            uint32
}

type sge struct {
	_      structs.HostLayout
	addr   uintptr
	length uint32
	lkey   uint32
}

type sendWR struct {
	_          structs.HostLayout
	wrID       uint64
	next       uintptr
	sgList     uintptr
	numSGE     int32
	opcode     uint32
	sendFlags  uint32
	immData    [4]byte
	remoteAddr uint64
	rkey       uint32
	_          [76]byte
}

type recvWR struct {
	_    structs.HostLayout
	wrID uint64
	next uintptr
	_    [2]uintptr
}

// ECE is struct ibv_ece: a vendor's options for enhanced connection establishment,
// such as selective repeat. The zero value stands for none.
type ECE struct {
	_       structs.HostLayout
	Vendor  uint32
	Options uint32
	_       uint32
}

type asyncEvent struct {
	_         structs.HostLayout
	element   uint64
	eventType uint32
}

// Offsets into structs that the library owns.
const (
	contextPollCQ      = 96
	contextReqNotifyCQ = 104
	contextPostSend    = 208
	contextPostRecv    = 216
	contextAsyncFD     = 268
	contextMutex       = 280 // abi_compat follows it
	mrLKey             = 36
	mrRKey             = 40
	qpQPNum            = 52
	channelFD          = 8

	// struct verbs_context ends with the ibv_context and grows at its front.
	extendedSize      = -8
	extendedQueryPort = -320
)

const (
	accessLocalWrite      = 1 << 0
	accessRemoteWrite     = 1 << 1
	accessRemoteRead      = 1 << 2
	accessRelaxedOrdering = 1 << 20

	forkUnneeded = 2

	qptRC = 2

	qpsInit = 1
	qpsRTR  = 2
	qpsRTS  = 3

	qpState           = 1 << 0
	qpAccessFlags     = 1 << 3
	qpPkeyIndex       = 1 << 4
	qpPort            = 1 << 5
	qpAV              = 1 << 7
	qpPathMTU         = 1 << 8
	qpTimeout         = 1 << 9
	qpRetryCnt        = 1 << 10
	qpRNRRetry        = 1 << 11
	qpRQPSN           = 1 << 12
	qpMaxQPRdAtomic   = 1 << 13
	qpMinRNRTimer     = 1 << 15
	qpSQPSN           = 1 << 16
	qpMaxDestRdAtomic = 1 << 17
	qpDestQPN         = 1 << 20

	wrRDMAWrite        = 0
	wrRDMAWriteWithImm = 1
	wrRDMARead         = 4

	sendSignaled = 1 << 1
	sendInline   = 1 << 3
)
