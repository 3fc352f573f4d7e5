package weft

import (
	"log/slog"
	"time"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/transport"
	"github.com/weftccl/weft/transport/ib"
	"github.com/weftccl/weft/transport/ncclnet"
)

// Config says how to join a job. The zero value is a job of one rank with the
// default settings. [ConfigFromEnv] fills each field from the variable beside it,
// which docs/settings.md describes.
type Config struct {
	Rank int // RANK
	Size int // WORLD_SIZE

	// Addr is the host:port at which rank 0 listens for the others. A loopback
	// address keeps the whole job on loopback. (MASTER_ADDR, MASTER_PORT)
	Addr string

	// Store, if not nil, is where rank 0 publishes an address of its own choosing.
	// Addr is then optional, and only shows which network to use.
	Store Store

	// Replacement says that this process stands in for a rank that has died, as
	// `weft run --restarts` does. Join then acts as [JoinRunning] if the job has started.
	Replacement bool `setting:"WEFT_REPLACEMENT"`

	// Token is a secret that all the ranks share and prove to each other. If it is
	// empty, Join takes WEFT_TOKEN, or else passes a random one through Store, or
	// else uses the file ~/.weft/token, which it makes on first use.
	Token string `setting:"WEFT_TOKEN"`

	// JobID names the job. Ranks that give different names never meet.
	// [ConfigFromEnv] takes the launcher's, unless the variable is set.
	JobID string `setting:"WEFT_JOB_ID"`

	// Encrypt says which traffic is encrypted. By default it is all the TCP traffic
	// that leaves a host.
	Encrypt transport.Encryption `setting:"WEFT_ENCRYPT"`

	// Transports names the only transports that may be used.
	Transports []string `setting:"WEFT_TRANSPORT"`

	// Plugins are more transports. They, and then those given to
	// transport.Register, rank below shared memory and above the other built-in ones.
	Plugins []transport.Transport

	// Algo binds the collectives that have an algorithm of that name, such as
	// "ring" or "tree". Empty leaves the choice to the planner.
	Algo string `setting:"WEFT_ALGO"`

	// Reproducible makes every reduction equal, bit for bit, to the left-to-right
	// one in rank order, with floats under 32 bits summed in float32.
	Reproducible bool `setting:"WEFT_REPRODUCIBLE"`

	// SocketIfname selects interfaces by prefix, as in NCCL: "eth,ib", "=eth0" for
	// exact names, "^docker" to exclude.
	SocketIfname string `setting:"WEFT_SOCKET_IFNAME"`

	// Workers is how many threads share each long sum, copy or TCP message, up to 16.
	// With 1, the caller's does it all. Zero leaves the number to the planner.
	Workers int `setting:"WEFT_WORKERS"`

	// PortRange, such as "40000-40099", bounds the ports that weft picks for
	// itself.
	PortRange string `setting:"WEFT_PORT_RANGE"`

	// HostID replaces the detected identity of this host. Only ranks with the same
	// one share memory.
	HostID string `setting:"WEFT_HOSTID"`

	// TopoFile is a topology in NCCL's XML, merged with what is detected.
	TopoFile string `setting:"WEFT_TOPO_FILE"`

	// Device places this rank at a GPU index, a PCI bus id or "numa:N". Empty
	// places it by its CPU affinity, or else by its local rank.
	Device string `setting:"WEFT_DEVICE"`

	// Location places this host in the network, as a dotted path, widest first, such
	// as "hall.rack3". Plans send as little as they can between groups of hosts.
	Location string `setting:"WEFT_LOCATION"`

	// NoMeasure keeps a job of four or more hosts with no Location from measuring its
	// network at Join, to find racks, sites and slow hosts. WEFT_MEASURE=0 sets it.
	NoMeasure bool `setting:"WEFT_MEASURE=false"`

	// P2PDisable keeps the GPUs of a host out of each other's memory. Their data then
	// passes through pinned host memory.
	P2PDisable bool `setting:"WEFT_P2P_DISABLE"`

	// NetGDRLevel is how far from a GPU an RDMA adapter may be and still use its memory,
	// as in NCCL: from "LOC", for never, to "SYS". Empty means "P2C".
	NetGDRLevel string `setting:"WEFT_NET_GDR_LEVEL"`

	// Timeout is how long start-up, or a call that makes no progress, waits for a
	// rank that is alive. Zero means 30 minutes.
	Timeout time.Duration `setting:"WEFT_TIMEOUT"`

	// PeerTimeout is how long a rank may be silent before it counts as frozen or
	// cut off. Zero means 30 seconds.
	PeerTimeout time.Duration `setting:"WEFT_PEER_TIMEOUT"`

	// TraceDir is a folder that receives a trace of each rank's calls.
	TraceDir string `setting:"WEFT_TRACE"`

	// PlanFile is where rank 0 saves the job's plan at Join, as [Comm.WritePlan] gives it:
	// JSON or SVG if the name ends in .json or .svg, and otherwise text.
	PlanFile string `setting:"WEFT_PLAN_FILE"`

	IB        ib.Options      // WEFT_IB_*
	NetPlugin ncclnet.Options // WEFT_NET_PLUGIN

	// Log receives weft's messages. Nil writes warnings to standard error.
	Log *slog.Logger `setting:"WEFT_LOG"`

	given *settings.Given
}

// Store is a key-value store that every rank of a job can reach, such as a
// runtime's own. Rank 0 sets one key, and the others get it; a second key lists
// members for [JoinRunning]. Unless there is a Token, whoever can read them can join.
// Its methods are:
//
//	Set(ctx context.Context, key string, value []byte) error // creates or replaces a key
//	Get(ctx context.Context, key string) ([]byte, error)     // waits for the key, and returns its latest value
type Store = control.Store
