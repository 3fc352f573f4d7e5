//go:build linux

package verbs

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/testenv"
)

// layouts gives the C name of each named field, in order.
var layouts = []struct {
	value  any
	name   string
	fields string
}{
	{PortAttr{}, "ibv_port_attr", "state active_mtu max_msg_sz pkey_tbl_len lid active_width active_speed link_layer flags active_speed_ex"},
	{Route{}, "ibv_ah_attr", "grh.dgid grh.sgid_index grh.hop_limit grh.traffic_class dlid sl is_global port_num"},
	{Completion{}, "ibv_wc", "wr_id status vendor_err imm_data qp_num"},
	{qpCap{}, "ibv_qp_cap", "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data"},
	{qpInitAttr{}, "ibv_qp_init_attr", "send_cq recv_cq cap qp_type"},
	{qpAttr{}, "ibv_qp_attr", "qp_state path_mtu rq_psn sq_psn dest_qp_num qp_access_flags ah_attr pkey_index " +
		"max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry"},
	{sge{}, "ibv_sge", "addr length lkey"},
	{sendWR{}, "ibv_send_wr", "wr_id next sg_list num_sge opcode send_flags imm_data wr.rdma.remote_addr wr.rdma.rkey"},
	{recvWR{}, "ibv_recv_wr", "wr_id next"},
	{ECE{}, "ibv_ece", "vendor_id options"},
	{asyncEvent{}, "ibv_async_event", "element event_type"},
}

var constants = map[string]int{
	"offsetof(struct ibv_context, ops.poll_cq)":       contextPollCQ,
	"offsetof(struct ibv_context, ops.req_notify_cq)": contextReqNotifyCQ,
	"offsetof(struct ibv_context, ops.post_send)":     contextPostSend,
	"offsetof(struct ibv_context, ops.post_recv)":     contextPostRecv,
	"offsetof(struct ibv_context, async_fd)":          contextAsyncFD,
	"offsetof(struct ibv_context, abi_compat)":        contextABICompat(),
	"sizeof(struct ibv_context)":                      contextABICompat() + 8,
	"offsetof(struct ibv_mr, lkey)":                   mrLKey,
	"offsetof(struct ibv_mr, rkey)":                   mrRKey,
	"offsetof(struct ibv_qp, qp_num)":                 qpQPNum,
	"offsetof(struct ibv_comp_channel, fd)":           channelFD,
	"EXTENDED(sz)":                                    extendedSize,
	"EXTENDED(query_port)":                            extendedQueryPort,

	"IBV_PORT_ACTIVE": PortActive, "IBV_LINK_LAYER_ETHERNET": LinkLayerEthernet, "IBV_QPF_GRH_REQUIRED": FlagGRHRequired,
	"IBV_ACCESS_LOCAL_WRITE": accessLocalWrite, "IBV_ACCESS_REMOTE_WRITE": accessRemoteWrite,
	"IBV_ACCESS_RELAXED_ORDERING": accessRelaxedOrdering, "IBV_ACCESS_REMOTE_READ": accessRemoteRead,

	"IBV_FORK_UNNEEDED": forkUnneeded,

	"IBV_QPT_RC": qptRC, "IBV_QPS_INIT": qpsInit, "IBV_QPS_RTR": qpsRTR, "IBV_QPS_RTS": qpsRTS,
	"IBV_QP_STATE": qpState, "IBV_QP_ACCESS_FLAGS": qpAccessFlags, "IBV_QP_PKEY_INDEX": qpPkeyIndex,
	"IBV_QP_PORT": qpPort, "IBV_QP_AV": qpAV, "IBV_QP_PATH_MTU": qpPathMTU, "IBV_QP_TIMEOUT": qpTimeout,
	"IBV_QP_RETRY_CNT": qpRetryCnt, "IBV_QP_RNR_RETRY": qpRNRRetry, "IBV_QP_RQ_PSN": qpRQPSN,
	"IBV_QP_MAX_QP_RD_ATOMIC": qpMaxQPRdAtomic, "IBV_QP_MIN_RNR_TIMER": qpMinRNRTimer, "IBV_QP_SQ_PSN": qpSQPSN,
	"IBV_QP_MAX_DEST_RD_ATOMIC": qpMaxDestRdAtomic, "IBV_QP_DEST_QPN": qpDestQPN,

	"IBV_WR_RDMA_WRITE": wrRDMAWrite, "IBV_WR_RDMA_WRITE_WITH_IMM": wrRDMAWriteWithImm, "IBV_WR_RDMA_READ": wrRDMARead,
	"IBV_SEND_SIGNALED": sendSignaled, "IBV_SEND_INLINE": sendInline,

	"IBV_WC_SUCCESS": int(Success), "IBV_WC_LOC_QP_OP_ERR": int(localQPError), "IBV_WC_WR_FLUSH_ERR": int(flushed),
	"IBV_WC_RETRY_EXC_ERR": int(retryExceeded), "IBV_WC_FATAL_ERR": int(fatalError),
	"IBV_WC_RESP_TIMEOUT_ERR": int(responseTimeout), "IBV_WC_GENERAL_ERR": int(generalError),
	"IBV_WC_LOC_PROT_ERR": int(localProtectionError), "IBV_WC_REM_ACCESS_ERR": int(remoteAccessError),

	"IBV_EVENT_CQ_ERR": eventCQErr, "IBV_EVENT_DEVICE_FATAL": eventDeviceFatal,
	"IBV_EVENT_PORT_ACTIVE": eventPortActive, "IBV_EVENT_PORT_ERR": eventPortErr,
	"IBV_EVENT_LID_CHANGE": eventLIDChange, "IBV_EVENT_PKEY_CHANGE": eventPkeyChange,
	"IBV_EVENT_SM_CHANGE": eventSMChange, "IBV_EVENT_CLIENT_REREGISTER": eventClientReregister,
	"IBV_EVENT_GID_CHANGE": eventGIDChange,
}

// assertions is a C file that compiles only if the headers agree with Go.
func assertions(hasSpeedEx bool) string {
	var c strings.Builder
	c.WriteString("#include <infiniband/verbs.h>\n" +
		"#define EXTENDED(f) ((long)offsetof(struct verbs_context, f) - (long)offsetof(struct verbs_context, context))\n")
	equal := func(expression string, want any) {
		fmt.Fprintf(&c, "_Static_assert(%s == %d, \"Go has %[2]d for %[1]s\");\n", expression, want)
	}
	for _, l := range layouts {
		goType, names := reflect.TypeOf(l.value), strings.Fields(l.fields)
		size := goType.Size()
		for field := range goType.Fields() {
			if field.Name == "_" {
				continue
			}
			if names[0] == "active_speed_ex" && !hasSpeedEx {
				size = field.Offset
				break
			}
			equal(fmt.Sprintf("offsetof(struct %s, %s)", l.name, names[0]), field.Offset)
			equal(fmt.Sprintf("sizeof(((struct %s *)0)->%s)", l.name, names[0]), field.Type.Size())
			names = names[1:]
		}
		equal("sizeof(struct "+l.name+")", size)
	}
	for expression, want := range constants {
		equal(expression, want)
	}
	return c.String()
}

func TestLayoutsMatchTheHeaders(t *testing.T) {
	home, _ := os.UserHomeDir()
	tools := cmp.Or(os.Getenv("WEFT_TOOLS"), filepath.Join(home, ".cache/weft"))
	for name, include := range map[string]string{"system": "/usr/include", "conda-forge": filepath.Join(tools, "rdma-core/include")} {
		t.Run(name, func(t *testing.T) {
			header, err := os.ReadFile(filepath.Join(include, "infiniband/verbs.h"))
			if err != nil {
				testenv.Missing(t, "needs rdma-core's headers: %v", err)
			}
			testenv.CC(t, assertions(strings.Contains(string(header), "active_speed_ex")), "-fsyntax-only", "-I", include)
		})
	}
}
