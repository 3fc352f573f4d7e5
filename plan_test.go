package weft_test

import (
	"bytes"
	"context"
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/transport"
)

func TestWritePlan(t *testing.T) {
	// ring returns the ranks in the order of the plan's hosts.
	ring := func(c *weft.Comm) (ranks []int, err error) {
		var out bytes.Buffer
		var plan view.Plan
		err = errors.Join(c.WritePlan(&out, "json"), json.Unmarshal(out.Bytes(), &plan))
		for _, host := range plan.Layout {
			ranks = append(ranks, host.Ranks...)
		}
		return ranks, err
	}
	testjob.Run(t, 5, func(ctx context.Context, c *weft.Comm) error {
		if got, err := ring(c); err != nil || !slices.Equal(got, []int{0, 2, 4, 1, 3}) {
			return fmt.Errorf("the ring is %v: %w", got, err)
		}
		var text, picture bytes.Buffer
		var parsed struct {
			Words []string `xml:"text"`
		}
		if err := errors.Join(c.WritePlan(&text, "text"), c.WritePlan(&picture, "svg"), xml.Unmarshal(picture.Bytes(), &parsed)); err != nil {
			return err
		}
		for _, shown := range []string{text.String(), strings.Join(parsed.Words, "\n")} {
			if !strings.Contains(shown, "5 ranks on 5 hosts") || !strings.Contains(shown, "hall.<rack1>") {
				return fmt.Errorf("it shows %s", shown)
			}
		}
		if _, ok := errors.AsType[*weft.ArgumentError](c.WritePlan(&text, "pdf")); !ok {
			return errors.New("it takes an unknown format")
		}

		child, err := c.Split(ctx, min(c.Rank(), 1), 0)
		if err != nil {
			return err
		}
		got, err := ring(child)
		if c.Rank() > 0 && !slices.Equal(got, []int{0, 2, 1, 3}) {
			err = errors.Join(err, fmt.Errorf("after a split the ring is %v", got))
		}
		// Or else a Shrink could break the child for a rank that is still opening it.
		err = errors.Join(err, c.Barrier(ctx))
		if c.Rank() > 1 {
			rest, shrinkErr := child.Shrink(ctx, 0)
			if shrinkErr != nil {
				return shrinkErr
			}
			if got, _ := ring(rest); !slices.Equal(got, []int{0, 2, 1}) {
				err = errors.Join(err, fmt.Errorf("after a shrink the ring is %v", got))
			}
			err = errors.Join(err, rest.Close())
		}
		return errors.Join(err, child.Close())
	}, func(cfg *weft.Config) {
		cfg.HostID = fmt.Sprint(cfg.Rank)
		cfg.Location = fmt.Sprintf("Hall. <rack%d>", cfg.Rank%2)
	})
}

func TestPlanFile(t *testing.T) {
	dir := t.TempDir()
	settings := func(name string) testjob.Option {
		return func(cfg *weft.Config) {
			cfg.HostID = fmt.Sprint(cfg.Rank)
			env := map[string]string{
				"WEFT_PLAN_FILE":      filepath.Join(dir, name),
				"SLURM_TOPOLOGY_ADDR": fmt.Sprintf("core.leaf%d.node%d", cfg.Rank%2, cfg.Rank),
			}
			if err := cfg.ReadSettings(func(name string) string { return env[name] }); err != nil {
				t.Error(err)
			}
		}
	}
	for _, c := range []struct{ setting, file, want string }{
		{"plan", "plan", "3 ranks on 3 hosts.\n"},
		{"plan.SVG", "plan.SVG", "<svg"},
		{"plan.json", "plan.json", `"location":"core.leaf1"`},
		{"plan.json", "plan.2.json", `"levels":[{"groups":2}]`},
	} {
		testjob.Run(t, 3, func(ctx context.Context, c *weft.Comm) error { return c.Barrier(ctx) }, settings(c.setting))
		if text, err := os.ReadFile(filepath.Join(dir, c.file)); !bytes.Contains(text, []byte(c.want)) {
			t.Errorf("%s lacks %s: %v\n%s", c.file, c.want, err, text)
		}
	}
	for _, bad := range []string{"no/plan", "."} {
		if _, errs := testjob.Join(t.Context(), 1, settings(bad)); !strings.Contains(fmt.Sprint(errs[0]), "WEFT_PLAN_FILE=") {
			t.Errorf("%s gives %v", bad, errs[0])
		}
	}
}

// twoPorts is a transport that notes the devices of each link, and then leaves it to the next.
type twoPorts struct{ links *sync.Map }

func (twoPorts) Name() string { return "two-ports" }
func (twoPorts) Close() error { return nil }

func (p twoPorts) Open(context.Context, transport.Env) (transport.Endpoint, error) { return p, nil }

func (twoPorts) Devices() []transport.Device {
	return []transport.Device{{Name: "hca0", Port: 1, GBs: 25, Used: true}, {Name: "hca1", Port: 1, GBs: 25, Used: true}}
}

func (p twoPorts) Connect(_ context.Context, link transport.Link) (transport.Conn, error) {
	var names []string
	for _, d := range link.Devices {
		names = append(names, d.Name)
	}
	p.links.Store(fmt.Sprint(link.Peer[:len("rank 0")], names), true)
	return nil, transport.ErrNotApplicable
}

// Nobody pins these ranks, so only the plan can keep each to the port beside it.
func TestAnyTransportIsToldItsPorts(t *testing.T) {
	file := filepath.Join(t.TempDir(), "topo.xml")
	const topology = `<system><cpu numaid="0"><nic><net name="hca0" port="1"/></nic></cpu><cpu numaid="1"><nic><net name="hca1" port="1"/></nic></cpu></system>`
	if err := os.WriteFile(file, []byte(topology), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	var links sync.Map
	testjob.Run(t, 4, func(ctx context.Context, c *weft.Comm) error {
		data := make([]int32, 1<<18)
		return weft.AllReduce(ctx, c, data, data, weft.Sum)
	}, func(cfg *weft.Config) {
		cfg.HostID = fmt.Sprint(cfg.Rank / 2)
		cfg.TopoFile = file
		cfg.Plugins = []transport.Transport{twoPorts{&links}}
	})
	var got []string
	for link := range links.Range {
		got = append(got, fmt.Sprint(link))
	}
	slices.Sort(got)
	if want := []string{"rank 0[hca0]", "rank 1[hca1]", "rank 2[hca0]", "rank 3[hca1]"}; !slices.Equal(got, want) {
		t.Errorf("the links are %q, want %q", got, want)
	}
}
