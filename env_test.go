package weft_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/testjob"
)

func read(env map[string]string) (cfg weft.Config, err error) {
	err = cfg.ReadSettings(func(name string) string { return env[name] })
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
		"WEFT_SOCKET_IFNAME": "nosuch0", "NCCL_SOCKET_IFNAME": "=nosuch0", "NCCL_TOPO_FILE": "/no/such.xml",
		"WEFT_TRACE": "/dev/null/trace", "NCCL_NET_PLUGIN": "/no/such.so",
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
	cfg.Token, cfg.IB.HCA, cfg.NetPlugin.Plugin = "secret", "mlx5_1", "ofi"
	err := cfg.ReadSettings(func(name string) string { return map[string]string{"NCCL_IB_TC": "106", "NCCL_ROOT": "/opt"}[name] })
	if err != nil || cfg.Token != "secret" || cfg.IB.HCA != "mlx5_1" || cfg.IB.TrafficClass != 106 ||
		cfg.NetPlugin.Plugin != "ofi" || cfg.NetPlugin.Root != "/opt" {
		t.Errorf("got %+v, %v", cfg, err)
	}
}
