// Package settings is the one table of weft's settings, and reads them from the
// environment and from NCCL's files.
//
// To add a setting, add a row to [Table], and tag the field that receives it with
// `setting:"WEFT_NAME"`. A test then asks for its line in docs/settings.md.
package settings

import "strings"

// Setting is a row of the table.
type Setting struct {
	Name    string
	Shared  bool // NCCL has it too, with NCCL_ in place of WEFT_
	Type    Type
	Default string // as the settings page gives it
}

const shared, own = true, false

// Table has every setting.
var Table = []Setting{
	{"WEFT_TRANSPORT", own, list, "all"},
	{"WEFT_ALGO", own, word.or("auto", "default", "all"), "auto"},
	{"WEFT_REPRODUCIBLE", own, onOff, "0"},
	{"WEFT_TIMEOUT", own, duration, "30m"},
	{"WEFT_PEER_TIMEOUT", own, duration, "30s"},
	{"WEFT_TOKEN", own, secret, "found or made"},
	{"WEFT_JOB_ID", own, text, "the launcher's"},
	{"WEFT_REPLACEMENT", own, onOff, "0"},
	{"WEFT_ENCRYPT", own, encryption.or("auto", "default"), "auto"},
	{"WEFT_LOG", own, logLevel, "warn"},
	{"WEFT_TRACE", own, traceFolder, "off"},
	{"WEFT_PLAN_FILE", own, path.or("off", "none", "0"), "off"},
	{"WEFT_NCCL_FILES", own, onOff, "1"},

	{"WEFT_HOSTID", shared, text, "detected"},
	{"WEFT_TOPO_FILE", shared, topologyFile.or("none", "off"), "NCCL's, if it exists"},
	{"WEFT_DEVICE", own, text.or("auto"), "auto"},
	{"WEFT_LOCATION", own, text, "Slurm's, if it gives one"},
	{"WEFT_MEASURE", own, onOff.or("auto", "default"), "1"},
	{"WEFT_SOCKET_IFNAME", shared, interfaces.or("all", "any", "auto"), "all"},
	{"WEFT_WORKERS", own, workers, "auto"},
	{"WEFT_PORT_RANGE", own, text.or("all", "any", "auto"), "any"},

	{"WEFT_P2P_DISABLE", shared, onlyOne, "0"},
	{"WEFT_NET_GDR_LEVEL", shared, distance.or("auto", "default"), "P2C"},

	{"WEFT_IB_DISABLE", shared, onOff, "0"},
	{"WEFT_IB_HCA", shared, adapters.or("all", "any", "auto"), "all"},
	{"WEFT_IB_GID_INDEX", shared, integer(0, 255, ignore).or("auto", "-1"), "auto"},
	{"WEFT_IB_ADDR_FAMILY", shared, family, "AF_INET"},
	{"WEFT_IB_ADDR_RANGE", shared, subnet.or("all", "any", "auto"), "any"},
	{"WEFT_IB_ROCE_VERSION_NUM", shared, integer(1, 2, ignore), "2"},
	{"WEFT_IB_PKEY", shared, integer(0, 0xffff, lowBits), "0"},
	{"WEFT_IB_TC", shared, integer(0, 255, lowBits).or("auto", "-1"), "0"},
	{"WEFT_IB_SL", shared, integer(0, 15, lowBits).or("auto", "-1"), "0"},
	{"WEFT_IB_TIMEOUT", shared, ibTimeout, "16"},
	{"WEFT_IB_RETRY_CNT", shared, integer(0, 255, clamp), "6"},
	{"WEFT_IB_QPS_PER_CONNECTION", shared, integer(1, 128, clamp), "1"},
	{"WEFT_IB_ADAPTIVE_ROUTING", shared, onOff.or("auto", "-2"), "auto"},
	{"WEFT_IB_ECE_ENABLE", shared, onOff, "1"},
	{"WEFT_IB_USE_INLINE", shared, onOff, "1"},
	{"WEFT_IB_PCI_RELAXED_ORDERING", shared, relaxedOrdering, "2"},

	{"WEFT_NET_PLUGIN", shared, plugins.or("auto"), "auto"},
	{"NCCL_ROOT", own, path, "unset"},
	{"NCCL_ROOT_DIR", own, path, "unset"},
	{"NCCL_CONF_FILE", own, path, "~/.nccl.conf"},
	{"WEFT_NET_STREAMS", own, workers, "auto"},
	{"WEFT_LIBRARY", own, path, "the wheel's own"},
	{"WEFT_TOOLS", own, path, "~/.cache/weft"},
}

// Names returns the setting's spellings, the stronger first.
func (s Setting) Names() []string {
	if s.Shared {
		return []string{s.Name, strings.Replace(s.Name, "WEFT_", "NCCL_", 1)}
	}
	return []string{s.Name}
}
