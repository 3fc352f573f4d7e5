package doctor

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/host/shmem"
	"github.com/weftccl/weft/internal/launch"
)

// jobTimeout replaces the default WEFT_TIMEOUT, which allows for a rank's own work.
const jobTimeout = 2 * time.Minute

// host is what a rank says about where it runs.
type host struct {
	Name     string
	Rank     int
	Ports    []port
	Findings []Finding
}

// CheckJob examines every host of a job and the links between them. All ranks
// call it. Rank 0 gets the report; another gets one only if it cannot go on.
func CheckJob(ctx context.Context, launched launch.Job, environ []string, progress io.Writer) *Report {
	local := &Report{}
	cfg := local.checkSettings(environ)
	refused := local.Count(Problem) > 0
	cfg.Rank, cfg.Size = launched.Rank, launched.Size
	cfg.Addr, cfg.Store = launched.Addr, launched.Store
	cfg.JobID = cmp.Or(cfg.JobID, launched.ID)
	list := local.checkHost(ctx, cfg)
	if refused {
		return local
	}
	hostname, _ := os.Hostname()
	cfg.TraceDir, cfg.PlanFile = "", "" // the measurements are no part of the user's job
	cfg.Timeout = cmp.Or(cfg.Timeout, jobTimeout)
	me := host{Name: cmp.Or(cfg.HostID, hostname), Rank: cfg.Rank, Ports: portsOf(list), Findings: local.Findings}

	c, err := weft.Join(ctx, cfg) // even without devices, to tell the other ranks
	var report *Report
	if err == nil {
		defer c.Close()
		report, err = (&job{c, cfg, progress}).run(ctx, me)
	}
	if err != nil && (list != nil || local.Count(Problem) == 0) {
		local.add(linkCheck, Problem, "check that every rank is running, and that no firewall blocks MASTER_PORT or the ports in WEFT_PORT_RANGE",
			"the job failed: %s", plain(err))
	}
	if err != nil {
		return local
	}
	return report
}

type job struct {
	comm     *weft.Comm
	cfg      weft.Config
	progress io.Writer
}

func (j *job) run(ctx context.Context, me host) (*Report, error) {
	ranks, err := gather(ctx, j.comm, me)
	if err != nil {
		return nil, err
	}
	var report *Report
	var steps [][]trial
	var leaders []int
	if j.comm.Rank() == 0 {
		report = &Report{}
		steps = report.plan(ranks)
		for _, h := range firstOnEachHost(ranks) {
			leaders = append(leaders, h.Rank)
		}
	}
	if err := broadcast(ctx, j.comm, &leaders); err != nil {
		return nil, err
	}
	if err := tryCalls(ctx, j.comm, leaders); err != nil {
		return nil, err
	}
	if err := broadcast(ctx, j.comm, &steps); err != nil {
		return nil, err
	}

	var mine []Measurement
	for i, step := range steps {
		if report != nil && (i == 0 || steps[i-1][0].Rail != step[0].Rail) {
			fmt.Fprintf(j.progress, "measuring %s\n", step[0].Rail)
		}
		for _, t := range step {
			if end := slices.Index(t.Ranks[:], j.comm.Rank()); end >= 0 {
				m, err := j.measure(ctx, t, end)
				if err != nil {
					return nil, err
				}
				if end == 0 {
					mine = append(mine, m)
				}
			}
		}
		if err := j.comm.Barrier(ctx); err != nil {
			return nil, err
		}
	}
	all, err := gather(ctx, j.comm, mine)
	if report != nil && err == nil {
		report.Links = slices.Concat(all...)
		report.judgeLinks()
	}
	return report, err
}

func firstOnEachHost(ranks []host) (hosts []host) {
	seen := map[string]bool{}
	for _, h := range ranks {
		if !seen[h.Name] {
			seen[h.Name] = true
			hosts = append(hosts, h)
		}
	}
	return hosts
}

// plan takes in each rank's findings, and decides what to measure.
func (r *Report) plan(ranks []host) [][]trial {
	for _, h := range ranks {
		r.merge(h.Name, h.Findings)
	}
	hosts := firstOnEachHost(ranks)
	if len(r.Findings) == 0 {
		r.ok("hosts", "%s checked, and nothing is amiss", human.Count(len(hosts), "host"))
	}
	oneHost := len(hosts) == 1
	if oneHost {
		r.add(linkCheck, Note, "start it on two or more hosts", "all ranks are on %s, so only ranks 0 and 1 are measured, and no network", hosts[0].Name)
		hosts = []host{ranks[0], ranks[1]}
	}
	for i := range hosts {
		h := &hosts[i]
		if oneHost {
			h.Name = fmt.Sprint("rank ", h.Rank)
			h.Ports = h.Ports[:min(len(h.Ports), 1)]
		} else {
			h.Ports = slices.DeleteFunc(h.Ports, func(p port) bool { return p.Transport == shmem.Transport })
		}
	}
	rails := findRails(hosts)
	for _, rail := range rails {
		var lacking []string
		for i, h := range hosts {
			if _, ok := rail.ports[i]; !ok {
				lacking = append(lacking, h.Name)
			}
		}
		if lacking != nil {
			r.add(linkCheck, Warning, "run `weft devices` there to see why", "%s is missing on %s", rail.name, someOf(lacking)).Hosts = lacking
		}
	}
	return schedule(hosts, rails)
}
