package weft

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/netif"
	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/internal/launch"
	"github.com/weftccl/weft/internal/plan/place"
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
	cfg := Config{Rank: job.Rank, Size: job.Size, Addr: job.Addr, Store: job.Store, JobID: job.ID}
	if err := cfg.ReadSettings(os.Getenv); err != nil {
		return Config{}, err
	}
	return cfg, nil
}

// ReadSettings fills in the settings from the WEFT_ variables that getenv gives,
// or from NCCL's where it has one of the same meaning, or from NCCL's files. It is
// for runtimes that know Rank, Size and the rendezvous themselves.
//
// A setting that is unset or empty leaves its field alone, and a file sets only
// a field that is zero. Warnings go to Log.
func (c *Config) ReadSettings(getenv func(string) string) (err error) {
	if c.given, err = c.given.Fill(c, getenv, c.Log); err != nil {
		return c.explain(err)
	}
	c.Location = cmp.Or(c.Location, place.SlurmLocation(getenv))
	// These two keep their own record of how they were set.
	quiet := settings.Quiet(getenv)
	return c.explain(cmp.Or(c.IB.ReadSettings(quiet), c.NetPlugin.ReadSettings(quiet), c.checkSettings()))
}

// findToken gives a job whose Config has no Token its secret.
func findToken(job *control.Config) (err error) {
	job.Token = cmp.Or(job.Token, settings.Clean(os.Getenv("WEFT_TOKEN")))
	if job.Token != "" {
		job.TokenSource = "WEFT_TOKEN"
	} else if !job.Alone() && job.Store == nil {
		job.Token, job.TokenSource, err = launch.UserSecret()
	}
	return err
}

// explain makes an error quote its setting as the user set it, and start with "weft: ".
func (c *Config) explain(err error) error {
	err = c.given.Explain(err)
	if err == nil || strings.HasPrefix(err.Error(), "weft: ") {
		return err
	}
	return fmt.Errorf("weft: %w", err)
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
	if c.Workers < 0 || c.Workers > transport.MaxWorkers {
		return &transport.SettingError{Name: "WEFT_WORKERS", Value: fmt.Sprint(c.Workers), Err: fmt.Errorf("want 1 to %d", transport.MaxWorkers)}
	}
	level, err := settings.Normal("WEFT_NET_GDR_LEVEL", c.NetGDRLevel)
	if err != nil {
		return err
	}
	c.NetGDRLevel = level
	_, err = netif.ParsePortRange(c.PortRange)
	return err
}

func (c *Config) logger() *slog.Logger { return cmp.Or(c.Log, settings.Logger(slog.LevelWarn)) }
