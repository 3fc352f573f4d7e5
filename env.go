package weft

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/launch"
	"github.com/weftccl/weft/internal/sched"
	"github.com/weftccl/weft/transport"
)

// ConfigFromEnv reads this rank's place in the job from its launcher's variables
// (RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or those of mpirun or srun),
// and its settings as [Config.ReadSettings] does. With no launcher, the job has
// one rank.
func ConfigFromEnv() (Config, error) {
	job, err := launch.Detect(os.Getenv)
	if err != nil {
		return Config{}, fmt.Errorf("weft: %w", err)
	}
	cfg := Config{Rank: job.Rank, Size: job.Size, Addr: job.Addr, Store: job.Store}
	if err := cfg.ReadSettings(os.Getenv); err != nil {
		return Config{}, err
	}
	return cfg, nil
}

// ReadSettings fills in the settings from the WEFT_ variables that getenv gives,
// or from NCCL's where it has one of the same meaning. It is for runtimes that know
// Rank, Size and the rendezvous themselves.
//
// A variable that is unset or empty leaves its field alone.
func (c *Config) ReadSettings(getenv func(string) string) error {
	c.spellings = maps.Clone(c.spellings)
	if c.spellings == nil {
		c.spellings = map[string]string{}
	}
	for _, s := range []struct {
		name  string
		nccl  bool
		parse func(string) error
	}{
		{"TRANSPORT", false, c.parseTransports},
		{"ALGO", false, c.parseAlgo},
		{"REPRODUCIBLE", false, parseSwitch(&c.Reproducible)},
		{"SOCKET_IFNAME", true, parseText(&c.SocketIfname)},
		{"PORT_RANGE", false, parseText(&c.PortRange)},
		{"HOSTID", true, parseText(&c.HostID)},
		{"TOPO_FILE", true, parseText(&c.TopoFile)},
		{"DEVICE", false, parseText(&c.Device)},
		{"NET_PLUGIN", true, func(string) error { return nil }}, // ncclnet parses it, below
		{"TIMEOUT", false, parseDuration(&c.Timeout)},
		{"PEER_TIMEOUT", false, parseDuration(&c.PeerTimeout)},
		{"TOKEN", false, parseText(&c.Token)},
		{"TRACE", false, parseText(&c.TraceDir)},
		{"LOG", false, c.parseLog},
	} {
		name := "WEFT_" + s.name
		value := getenv(name)
		if value == "" && s.nccl {
			name = "NCCL_" + s.name
			value = getenv(name)
			c.spellings[quote("WEFT_"+s.name, value)] = quote(name, value)
		}
		if value == "" {
			continue
		}
		if err := s.parse(value); err != nil {
			return fmt.Errorf("weft: %w", &transport.SettingError{Name: name, Value: value, Err: err})
		}
	}

	err := c.IB.ReadSettings(getenv)
	if err == nil {
		err = c.NetPlugin.ReadSettings(getenv)
	}
	if err == nil {
		err = c.checkSettings()
	}
	return c.explain(err)
}

func quote(name, value string) string { return fmt.Sprintf("%s=%q", name, value) }

// explain makes an error quote each setting as the user set it.
func (c *Config) explain(err error) error {
	if err == nil {
		return nil
	}
	text := err.Error()
	for quoted, set := range c.spellings {
		text = strings.ReplaceAll(text, quoted, set)
	}
	if !strings.HasPrefix(text, "weft: ") {
		text = "weft: " + text
	}
	return &reworded{text, err}
}

func parseText(field *string) func(string) error {
	return func(value string) error {
		*field = value
		return nil
	}
}

func parseSwitch(field *bool) func(string) error {
	return func(value string) error {
		switch word(value) {
		case "1", "true", "yes", "on":
			*field = true
		case "0", "false", "no", "off":
			*field = false
		default:
			return errors.New("use 1 or 0")
		}
		return nil
	}
}

func parseDuration(field *time.Duration) func(string) error {
	return func(value string) (err error) {
		if *field, err = time.ParseDuration(word(value)); err != nil || *field <= 0 {
			return errors.New("use a positive duration with a unit, such as 30s or 10m")
		}
		return nil
	}
}

// word ignores the letter case and the spaces around a value.
func word(value string) string { return strings.ToLower(strings.TrimSpace(value)) }

func (c *Config) parseTransports(value string) error {
	c.Transports = nil
	for name := range strings.SplitSeq(value, ",") {
		if name = word(name); name != "" {
			c.Transports = append(c.Transports, name)
		}
	}
	if c.Transports == nil {
		return errors.New("it names no transport; use a list such as shm,socket")
	}
	c.spellings[quote("WEFT_TRANSPORT", strings.Join(c.Transports, ","))] = quote("WEFT_TRANSPORT", value)
	return nil
}

func (c *Config) parseAlgo(value string) error {
	c.Algo = word(value)
	c.spellings[quote("WEFT_ALGO", c.Algo)] = quote("WEFT_ALGO", value)
	return nil
}

func (c *Config) parseLog(value string) error {
	var level slog.Level
	switch name := word(value); name {
	case "off", "none":
		c.Log = slog.New(slog.DiscardHandler)
		return nil
	case "warning":
		level = slog.LevelWarn
	default:
		if level.UnmarshalText([]byte(name)) != nil {
			return errors.New("use debug, info, warn, error or off")
		}
	}
	c.Log = stderrLog(level)
	return nil
}

func stderrLog(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})).With("from", "weft")
}

// checkSettings finds the settings that are wrong on any machine.
func (c *Config) checkSettings() error {
	if algos := sched.Algos(); c.Algo != "" && !slices.Contains(algos, c.Algo) {
		return &transport.SettingError{Name: "WEFT_ALGO", Value: c.Algo, Err: fmt.Errorf("no such algorithm; use one of %s", strings.Join(algos, ", "))}
	}
	if c.Timeout < 0 || c.PeerTimeout < 0 {
		return fmt.Errorf("Config.Timeout is %v and Config.PeerTimeout is %v; neither may be negative", c.Timeout, c.PeerTimeout)
	}
	if slices.Contains(c.Plugins, nil) {
		return errors.New("Config.Plugins holds a nil transport")
	}
	_, err := netif.ParsePortRange(c.PortRange)
	return err
}

func (c *Config) logger() *slog.Logger {
	if c.Log == nil {
		return stderrLog(slog.LevelWarn)
	}
	return c.Log
}
