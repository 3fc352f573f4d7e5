package planview_test

import (
	"bytes"
	"context"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"io"
	"maps"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/testing/testjob"
	"github.com/weftccl/weft/internal/tools/planview"
)

func sample(tb testing.TB) []*graph.Graph {
	g, err := graph.ReadFile("../../../graph/testdata/eight-gpus.xml")
	if err != nil {
		tb.Fatal(err)
	}
	return []*graph.Graph{g}
}

func bare() []*graph.Graph { return []*graph.Graph{graph.Detect(fstest.MapFS{})} }

func render(tb testing.TB, job planview.Job, write func(*planview.Report, io.Writer) error) []byte {
	tb.Helper()
	report, err := planview.New(job)
	var out bytes.Buffer
	if err == nil {
		err = write(report, &out)
	}
	if err != nil {
		tb.Fatal(err)
	}
	return out.Bytes()
}

type plan struct {
	Rings, Trees []struct {
		Ranks []int
		GBs   float64
	}
	Bound     float64 `json:"bound_gbs"`
	Allreduce []struct {
		Bytes     int
		Algorithm string
		TimeUS    float64 `json:"time_us"`
	}
}

func asJSON(t *testing.T, job planview.Job) (p plan) {
	t.Helper()
	if err := json.Unmarshal(render(t, job, (*planview.Report).WriteJSON), &p); err != nil {
		t.Fatal(err)
	}
	return p
}

func TestJSONListsEveryRank(t *testing.T) {
	for _, c := range []struct {
		job   planview.Job
		ranks int
		gbs   float64
	}{
		{planview.Job{Machines: sample(t), Hosts: 3}, 24, 168},
		{planview.Job{Machines: sample(t), Hosts: 1, RanksPerHost: 2}, 2, 370.8},
		{planview.Job{Machines: sample(t), Hosts: 1, RanksPerHost: 19}, 19, 370.8},
		{planview.Job{Machines: bare(), Hosts: 1}, 1, 20},
		{planview.Job{Machines: slices.Concat(sample(t), bare()), Hosts: 3}, 17, 1.25},
	} {
		p := asJSON(t, c.job)
		total := 0.0
		for _, ring := range p.Rings {
			total += ring.GBs
		}
		for _, channel := range slices.Concat(p.Rings, p.Trees) {
			if sorted := slices.Compact(slices.Sorted(slices.Values(channel.Ranks))); len(sorted) != c.ranks || sorted[c.ranks-1] != c.ranks-1 {
				t.Errorf("%v does not list %d ranks", channel.Ranks, c.ranks)
			}
		}
		if total != c.gbs || p.Bound != c.gbs || len(p.Trees) == 0 {
			t.Errorf("%d ranks: %g GB/s of %g and %d trees, want all of %g", c.ranks, total, p.Bound, len(p.Trees), c.gbs)
		}
	}
}

func TestAlgorithmsAreThoseThatAJobRuns(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("weft plan supposes shared memory, which needs Linux")
	}
	here := graph.Detect(fstest.MapFS{"sys/devices/system/node/node0/cpulist": {Data: fmt.Append(nil, "0-", runtime.NumCPU()-1)}})
	job := planview.Job{Machines: []*graph.Graph{here}, Hosts: 1, RanksPerHost: 6, Sizes: []int{8, 2 << 10, 8 << 10, 64 << 10, 1 << 20}}
	rows := asJSON(t, job).Allreduce
	if rows[0].Algorithm == rows[len(rows)-1].Algorithm {
		t.Errorf("one algorithm for small and large: %v", rows)
	}
	testjob.Run(t, job.RanksPerHost, func(ctx context.Context, c *weft.Comm) error {
		want := map[string]uint64{}
		for _, row := range rows {
			data := make([]int32, row.Bytes/4)
			if err := weft.AllReduce(ctx, c, data, data, weft.Sum); err != nil {
				return err
			}
			want[row.Algorithm]++
			if got := c.Stats().Algorithms["AllReduce"]; !maps.Equal(got, want) {
				return fmt.Errorf("up to %d bytes the job ran %v, and the plan has %v", row.Bytes, got, want)
			}
		}
		return nil
	})
}

func TestOnlyTheRDMAPortsSetTheTime(t *testing.T) {
	g, err := graph.ReadXML("two ports", strings.NewReader(`<system><cpu numaid="0"><nic><net name="mlx5_0" port="1" speed="1000" gdr="1"/></nic>`+
		`<nic><net name="eth0" speed="8000" rdma="0"/></nic></cpu></system>`))
	if err != nil {
		t.Fatal(err)
	}
	// Each of two hosts sends 1 GB.
	if us := asJSON(t, planview.Job{Machines: []*graph.Graph{g}, Hosts: 2, Sizes: []int{1e9}}).Allreduce[0].TimeUS; us < 8e6 || us > 8.1e6 {
		t.Errorf("it takes %g µs, want 8 s", us)
	}
}

func TestAlgoIsBound(t *testing.T) {
	if p := asJSON(t, planview.Job{Machines: bare(), Hosts: 4, Sizes: []int{8}, Algo: "ring"}); len(p.Allreduce) != 1 || p.Allreduce[0].Algorithm != "ring" {
		t.Errorf("bound to ring, it shows %+v", p.Allreduce)
	}
}

func TestTextAndSVG(t *testing.T) {
	job := planview.Job{Machines: sample(t), Hosts: 100}
	var picture struct {
		Words []string `xml:"text"`
	}
	if err := xml.Unmarshal(render(t, job, (*planview.Report).WriteSVG), &picture); err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{string(render(t, job, (*planview.Report).WriteText)), strings.Join(picture.Words, "\n")} {
		for _, want := range []string{"800 ranks at GPUs on 100 hosts", "168 GB/s of at most 168", "NIC 0000:13:00.0", "mlx5_3", "7 deep", "2/14", "0.57/0.57", "bound by latency"} {
			if !strings.Contains(text, want) {
				t.Errorf("no %q in\n%s", want, text)
			}
		}
	}
}

func TestNCCLGraph(t *testing.T) {
	for hosts, want := range map[int]struct {
		channels, devices int
		gbs               float64
	}{1: {16, 8, 23.175}, 2: {7, 10, 24}} {
		data, err := planview.NCCLGraph(planview.Job{Machines: sample(t), Hosts: hosts})
		var file struct {
			Graphs []struct {
				Count    int     `xml:"nchannels,attr"`
				GBs      float64 `xml:"speedintra,attr"`
				Inside   string  `xml:"typeintra,attr"`
				Channels []struct {
					Devices []xml.Name `xml:",any"`
				} `xml:"channel"`
			} `xml:"graph"`
		}
		if err != nil || xml.Unmarshal(data, &file) != nil || len(file.Graphs) != 2 || file.Graphs[0].GBs != want.gbs {
			t.Fatalf("%v\n%s", err, data)
		}
		for _, g := range file.Graphs {
			if g.Count != want.channels || len(g.Channels) != g.Count || len(g.Channels[0].Devices) != want.devices || g.Inside != "NVL" {
				t.Errorf("%d hosts: got %+v, want %+v", hosts, g, want)
			}
		}
	}
}

func TestBadJobs(t *testing.T) {
	for want, job := range map[string]planview.Job{
		"--hosts 0":           {Machines: bare()},
		"--ranks-per-host -1": {Machines: bare(), Hosts: 1, RanksPerHost: -1},
		"than the limit":      {Machines: bare(), Hosts: 1 << 40, RanksPerHost: 1 << 20},
		`WEFT_ALGO="magic"`:   {Machines: bare(), Hosts: 2, Algo: "magic"},
	} {
		if _, err := planview.New(job); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for want, job := range map[string]planview.Job{
		"shows none":           {Machines: bare(), Hosts: 1},
		"one rank on each GPU": {Machines: sample(t), Hosts: 1, RanksPerHost: 9},
	} {
		if _, err := planview.NCCLGraph(job); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// BenchmarkPlanAtScale is `weft plan --format json` for 131,072 ranks.
func BenchmarkPlanAtScale(b *testing.B) {
	for b.Loop() {
		render(b, planview.Job{Machines: sample(b), Hosts: 16384}, (*planview.Report).WriteJSON)
	}
}
