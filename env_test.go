package weft_test

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/control"
	table "github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/transport"
)

// getenvOf gives those variables, and keeps out this machine's NCCL files.
func getenvOf(env map[string]string) func(string) string {
	return func(name string) string { return cmp.Or(env[name], map[string]string{"WEFT_NCCL_FILES": "0"}[name]) }
}

func read(env map[string]string) (cfg weft.Config, err error) {
	err = cfg.ReadSettings(getenvOf(env))
	return cfg, err
}

func TestReadSettings(t *testing.T) {
	cfg, err := read(map[string]string{
		"WEFT_TRANSPORT": " SHM, socket,", "WEFT_ALGO": "Ring", "WEFT_TIMEOUT": "90s", "WEFT_REPRODUCIBLE": "1",
		"WEFT_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": "=lo", "WEFT_HOSTID": "ours", "NCCL_HOSTID": "theirs",
		"WEFT_PORT_RANGE": "40000-40099", "WEFT_LOG": "INFO", "NCCL_ALGO": "CollNet",
	})
	if err != nil || !slices.Equal(cfg.Transports, []string{"shm", "socket"}) || cfg.Algo != "ring" ||
		cfg.Timeout != 90*time.Second || !cfg.Reproducible || cfg.SocketIfname != "=lo" || cfg.HostID != "ours" ||
		cfg.PortRange != "40000-40099" || cfg.Log == nil {
		t.Errorf("got %+v, %v", cfg, err)
	}
}

func TestWrongSettingsAreQuotedAsTheyWereSet(t *testing.T) {
	for name, value := range map[string]string{
		"WEFT_TRANSPORT": "shm, Pigeon", "WEFT_ALGO": "Spiral", "WEFT_TIMEOUT": "30", "WEFT_PEER_TIMEOUT": "-1s",
		"WEFT_REPRODUCIBLE": "maybe", "WEFT_LOG": "loud", "WEFT_PORT_RANGE": "9-1", "WEFT_DEVICE": "teapot",
		"WEFT_SOCKET_IFNAME": "nosuch0", "NCCL_SOCKET_IFNAME": "=nosuch0", "WEFT_TOPO_FILE": "/no/such.xml",
		"WEFT_TRACE": "/dev/null/trace", "WEFT_NET_PLUGIN": "/no/such.so",
	} {
		cfg, err := read(map[string]string{name: value})
		if err == nil {
			cfg.Size, cfg.Addr = 1, "127.0.0.1:1"
			var c *weft.Comm
			c, err = weft.Join(t.Context(), cfg)
			err = errors.Join(err, c.Close())
		}
		if err := refused(err, name+`="`+value+`"`); err != nil {
			t.Error(err)
		}
	}
}

func TestSettingsThatTheJobCannotMeet(t *testing.T) {
	for want, settings := range map[string][]setting{
		`WEFT_TRANSPORT="shm"`:  {hosts(2), transports("shm")},
		"do not use shm":        {func(c *weft.Config) { c.Transports = []string{"shm", "socket"}[c.Rank%2:][:1] }},
		`WEFT_ALGO="shared"`:    {hosts(2), algo("shared")},
		`WEFT_ALGO="host-ring"`: {algo("host-ring")},
		`WEFT_ALGO="ring"`:      {algo("ring"), reproducible},
		"WEFT_REPRODUCIBLE":     {func(c *weft.Config) { c.Reproducible = c.Rank == 1 }},
	} {
		comms, errs := testjob.Join(t.Context(), 3, settings...)
		for rank, err := range errs {
			if err := errors.Join(refused(err, want), comms[rank].Close()); err != nil {
				t.Errorf("rank %d: %v", rank, err)
			}
		}
	}
}

func TestWrongJobs(t *testing.T) {
	for want, cfg := range map[string]weft.Config{
		"Config.Size is -1": {Size: -1},
		"Config.Rank is 2":  {Rank: 2, Size: 2, Addr: "127.0.0.1:1"},
		"a place to meet":   {Size: 2},
		"may be negative":   {Timeout: -1},
	} {
		_, err := weft.Join(t.Context(), cfg)
		if err := refused(err, want); err != nil {
			t.Error(err)
		}
	}
}

func TestReadSettingsKeepsWhatNoVariableSets(t *testing.T) {
	var cfg weft.Config
	cfg.Token = "secret"
	cfg.IB.HCA = "mlx5_1"
	cfg.NetPlugin.Plugin = "ofi"
	err := cfg.ReadSettings(getenvOf(map[string]string{"NCCL_IB_TC": "106", "NCCL_ROOT": "/opt"}))
	if err != nil || cfg.Token != "secret" || cfg.IB.HCA != "mlx5_1" || cfg.IB.TrafficClass != 106 ||
		cfg.NetPlugin.Plugin != "ofi" || cfg.NetPlugin.Root != "/opt" {
		t.Errorf("got %+v, %v", cfg, err)
	}
}

func TestEverySettingReachesAField(t *testing.T) {
	elsewhere := []string{"WEFT_NCCL_FILES", "NCCL_CONF_FILE", "WEFT_NET_STREAMS", "WEFT_LIBRARY", "WEFT_TOOLS"}
	// The record of what was given is a pointer, which differs each time.
	show := func(cfg weft.Config) string {
		return regexp.MustCompile(`given:\w+`).ReplaceAllString(fmt.Sprintf("%+v", cfg), "")
	}
	unset, _ := read(nil)
	for _, s := range table.Table {
		if slices.Contains(elsewhere, s.Name) {
			continue
		}
		changes := slices.ContainsFunc([]string{"0", "1", "ring", "1s", "ipv6", "10.0.0.0/8"}, func(value string) bool {
			cfg, err := read(map[string]string{s.Name: value})
			return err == nil && show(cfg) != show(unset)
		})
		if !changes {
			t.Errorf("no field of Config has the tag of %s", s.Name)
		}
	}
}

func TestDefaultTimeoutsAreTheTables(t *testing.T) {
	defaults := map[string]string{}
	for _, s := range table.Table {
		defaults[s.Name] = s.Default
	}
	cfg, err := read(map[string]string{"WEFT_TIMEOUT": defaults["WEFT_TIMEOUT"], "WEFT_PEER_TIMEOUT": defaults["WEFT_PEER_TIMEOUT"]})
	if err != nil || cfg.Timeout != control.DefaultTimeout || cfg.PeerTimeout != control.DefaultPeerTimeout {
		t.Errorf("got %+v, %v", cfg, err)
	}
}

func TestValuesThatNCCLAcceptsStopNoJob(t *testing.T) {
	for _, set := range []string{
		"NCCL_IB_TIMEOUT=1000", "NCCL_NET_PLUGIN=nosuch", "NCCL_NET_PLUGIN=,", "NCCL_TOPO_FILE=/no/such.xml", "NCCL_TOPO_FILE=/dev/null",
		"NCCL_SOCKET_IFNAME=q", "NCCL_SOCKET_IFNAME=,,", "NCCL_IB_HCA=mlx5_0:x,:1", "NCCL_IB_ADDR_RANGE=10.0.0.1", "NCCL_IB_DISABLE=2",
	} {
		name, value, _ := strings.Cut(set, "=")
		var log strings.Builder
		cfg := weft.Config{Size: 1, Addr: "127.0.0.1:1", Log: slog.New(slog.NewTextHandler(&log, nil))}
		err := cfg.ReadSettings(getenvOf(map[string]string{name: value}))
		if err == nil {
			var c *weft.Comm
			c, err = weft.Join(t.Context(), cfg)
			err = errors.Join(err, c.Close())
		}
		if n := strings.Count(log.String(), name+`=\"`+value); err != nil || n != 1 {
			t.Errorf("%s: got %v and %d warnings:\n%s", set, err, n, &log)
		}
	}
}

func TestAnErrorNamesTheFile(t *testing.T) {
	file := filepath.Join(t.TempDir(), "site.conf")
	if err := os.WriteFile(file, []byte("# ours\nNCCL_SOCKET_IFNAME=nosuch0\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	cfg, err := read(map[string]string{"WEFT_NCCL_FILES": "1", "NCCL_CONF_FILE": file})
	if err != nil {
		t.Fatal(err)
	}
	cfg.Addr = "127.0.0.1:1"
	_, err = cfg.OpenRegistry(t.Context())
	bad, ok := errors.AsType[*transport.SettingError](err)
	if !ok || bad.Name != "NCCL_SOCKET_IFNAME" || strings.Count(err.Error(), file+":2") != 1 {
		t.Errorf("got %v", err)
	}
}
