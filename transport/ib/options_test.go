package ib

import (
	"errors"
	"log/slog"
	"net/netip"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/transport"
)

func readOptions(env map[string]string) (o Options, err error) {
	env["WEFT_NCCL_FILES"], env["WEFT_LOG"] = "0", "off"
	err = o.ReadSettings(func(name string) string { return env[name] })
	return o, err
}

func TestReadSettings(t *testing.T) {
	got, err := readOptions(map[string]string{
		"WEFT_IB_HCA": "=mlx5_1", "NCCL_IB_HCA": "other", "WEFT_IB_TC": "", "NCCL_IB_TC": "0x6a", "NCCL_IB_SL": "-1",
		"NCCL_IB_GID_INDEX": "0", "NCCL_IB_DISABLE": "0", "NCCL_IB_TIMEOUT": "22", "NCCL_IB_RETRY_CNT": "13",
		"NCCL_IB_PKEY": "1", "NCCL_IB_QPS_PER_CONNECTION": " 4", "NCCL_IB_ADDR_FAMILY": "AF_INET6",
		"NCCL_IB_ADDR_RANGE": "fd00::/8", "NCCL_IB_ROCE_VERSION_NUM": "1", "NCCL_IB_ADAPTIVE_ROUTING": "0",
		"NCCL_IB_USE_INLINE": "0", "NCCL_IB_PCI_RELAXED_ORDERING": "0",
	})
	want := Options{
		HCA: "=mlx5_1", TrafficClass: 106, GIDIndex: new(0), Timeout: 22, Retries: new(13), PKeyIndex: 1, QueuePairs: 4,
		PreferIPv6: true, AddrRange: netip.MustParsePrefix("fd00::/8"), PreferRoCEv1: true, AdaptiveRouting: new(false),
		NoInline: true, NoRelaxedOrdering: true, given: got.given,
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	_, err = readOptions(map[string]string{"WEFT_IB_SL": "16"})
	if bad, ok := errors.AsType[*transport.SettingError](err); !ok || bad.Name != "WEFT_IB_SL" || bad.Value != "16" {
		t.Errorf("got %v", err)
	}
}

func TestOptionsOutOfRange(t *testing.T) {
	for want, o := range map[string]Options{
		`WEFT_IB_SL="-3": want a whole number from 0 to 15`: {ServiceLevel: -3},
		`WEFT_IB_TC="-1"`:                  {TrafficClass: -1},
		`WEFT_IB_TIMEOUT="32"`:             {Timeout: 32},
		`WEFT_IB_GID_INDEX="256"`:          {GIDIndex: new(256)},
		`WEFT_IB_QPS_PER_CONNECTION="129"`: {QueuePairs: maxQueuePairs + 1},
	} {
		_, err := survey(fstest.MapFS{}, o)
		mentions(t, err, want)
	}
}

func TestDefaultsAreTheTables(t *testing.T) {
	want := map[string]int{"WEFT_IB_TIMEOUT": defaultTimeout, "WEFT_IB_RETRY_CNT": maxRetries}
	for _, s := range settings.Table {
		if n, ok := want[s.Name]; ok && s.Default == strconv.Itoa(n) {
			delete(want, s.Name)
		}
	}
	if len(want) > 0 {
		t.Errorf("the table differs from %v", want)
	}
}

func TestGIDChosenForNCCLThatNoPortHas(t *testing.T) {
	tree := portTree("mlx5_0", "Ethernet", ndr, map[int]string{7: "10.0.0.1 v2"})
	o, err := readOptions(map[string]string{"NCCL_IB_GID_INDEX": "3", "NCCL_IB_ADDR_RANGE": "10.9.0.0/16"})
	must(t, err)
	var log strings.Builder
	devices, err := backEnd{o}.Survey(tree, slog.New(slog.NewTextHandler(&log, nil)))
	if err != nil || devices[0].Details["gid_index"] != 7 ||
		!strings.Contains(log.String(), "NCCL_IB_GID_INDEX") || !strings.Contains(log.String(), "NCCL_IB_ADDR_RANGE") {
		t.Errorf("got %v, %v and the log:\n%s", devices, err, &log)
	}
}
