package doctor

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/human"
)

// maxMessage bounds what one rank's word can make another allocate.
const maxMessage = 1 << 28

// host is what a rank says about where it runs.
type host struct {
	Name     string
	Rank     int
	Ports    []port
	Findings []Finding
}

// CheckJob examines every host of a job and the links between them. All ranks
// call it. Rank 0 gets the report; another gets one only if it cannot go on.
func CheckJob(ctx context.Context, cfg weft.Config, environ []string, progress io.Writer) *Report {
	local, list := checkHost(ctx, environ, cfg.Addr)
	if list == nil {
		return local
	}
	hostname, _ := os.Hostname()
	cfg.TraceDir, cfg.Algo, cfg.Reproducible = "", "", false
	me := host{Name: cmp.Or(cfg.HostID, hostname), Rank: cfg.Rank, Ports: portsOf(list), Findings: local.Findings}

	c, err := weft.Join(ctx, cfg)
	var report *Report
	if err == nil {
		defer c.Close()
		report, err = (&job{c, cfg, progress}).run(ctx, me)
	}
	if err != nil {
		local.add(linkCheck, Problem, "check that every rank is running, and that no firewall blocks MASTER_PORT or the ports in WEFT_PORT_RANGE",
			"the job failed: %s", plain(err))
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
	if j.comm.Rank() == 0 {
		report = &Report{}
		steps = report.plan(ranks)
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

// plan takes in each host's findings, and decides what to measure.
func (r *Report) plan(ranks []host) [][]trial {
	var hosts []host
	seen := map[string]bool{}
	for _, h := range ranks {
		if !seen[h.Name] {
			seen[h.Name], hosts = true, append(hosts, h)
			r.merge(h.Name, h.Findings)
		}
	}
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
			h.Name, h.Ports = fmt.Sprint("rank ", h.Rank), h.Ports[:min(len(h.Ports), 1)]
		} else {
			h.Ports = slices.DeleteFunc(h.Ports, func(p port) bool { return p.Transport == "shm" })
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

// gather returns every rank's value on rank 0, and nil elsewhere.
func gather[T any](ctx context.Context, c *weft.Comm, mine T) ([]T, error) {
	data, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	longest := []int64{0}
	if err := weft.AllReduce(ctx, c, longest, []int64{int64(len(data))}, weft.Max); err != nil {
		return nil, err
	}
	each := int(longest[0])
	if each > maxMessage/c.Size() {
		return nil, errors.New("a rank's report is too long")
	}
	for len(data) < each {
		data = append(data, ' ')
	}
	if c.Rank() != 0 {
		return nil, weft.Gather(ctx, c, nil, data, 0)
	}
	all, values := make([]byte, each*c.Size()), make([]T, c.Size())
	err = weft.Gather(ctx, c, all, data, 0)
	for i := 0; i < len(values) && err == nil; i++ {
		err = json.Unmarshal(all[i*each:][:each], &values[i])
	}
	return values, err
}

// broadcast copies rank 0's value to the others.
func broadcast[T any](ctx context.Context, c *weft.Comm, value *T) error {
	return carry(value, func(buf []byte) error { return weft.Broadcast(ctx, c, buf, 0) })
}

// carry moves a value as its length and then its JSON. At the receiving end,
// move overwrites the buffers.
func carry[T any](value *T, move func([]byte) error) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	header := binary.BigEndian.AppendUint64(nil, uint64(len(data)))
	if err := move(header); err != nil {
		return err
	}
	length := binary.BigEndian.Uint64(header)
	if length > maxMessage {
		return errors.New("a rank's message is too long")
	}
	data = append(data, make([]byte, length)...)[:length]
	if err := move(data); err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}
