package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/tools/bench"
	"github.com/weftccl/weft/internal/tools/spawn"
)

// runner measures tables.
type runner struct {
	*options
	dir   string
	log   io.Writer
	found []peer
	other string // the binary of another build of weft
}

// A contender is one program with one setting.
type contender struct {
	name         string
	command, env []string
	covers       func(*cell) bool // nil: every cell
	isWeft       bool

	// launch, if set, runs it in place of command, and returns its output.
	launch func(args []string) []byte
}

// checksummed names weft with WEFT_ENCRYPT=off, which stands beside weft and is no rival.
const checksummed = "weft checksummed"

// setup describes the machine, the peers and the method.
func (r *runner) setup() string {
	cpu := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo")
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); m != nil {
		cpu = string(m[1])
	}
	parts := []string{fmt.Sprintf("%d CPUs of %s", runtime.NumCPU(), cpu)}
	for _, p := range r.found {
		parts = append(parts, p.version)
	}
	if r.revision != "" {
		parts = append(parts, "revision "+r.revision)
	}
	for _, setting := range os.Environ() {
		if name, _, _ := strings.Cut(setting, "="); strings.HasPrefix(name, "WEFT_") && name != "WEFT_TOKEN" && name != "WEFT_TOOLS" {
			parts = append(parts, setting)
		}
	}
	return strings.Join(parts, "; ") + fmt.Sprintf(". Timed loops: %d of %v a round.", r.loops, r.loopTime)
}

func weftContender(t *table, name, binary string, flags ...string) contender {
	command := []string{binary, "bench", "-n", strconv.Itoa(t.Ranks), "--type", t.Type, fmt.Sprint("--rewrite=", t.Rewrite)}
	c := contender{name: name, command: append(command, flags...), isWeft: true}
	if t.Transport != "shm" { // which weft must pick by itself
		c.env = []string{"WEFT_TRANSPORT=" + t.Transport}
	}
	return c
}

// contenders returns weft as it is judged, then its rivals.
func (r *runner) contenders(t *table) []contender {
	all := []contender{weftContender(t, "weft", r.weft)}
	switch t.Against {
	case againstPlain:
		return []contender{weftContender(t, "weft", r.weft, "--alloc"), weftContender(t, "ordinary", r.weft, "--rewrite")}
	case againstBuild:
		all = append(all, weftContender(t, "revision", r.other))
	case againstAlgos:
		for _, algo := range r.algos {
			c := weftContender(t, algo, r.weft)
			c.env = append(c.env, "WEFT_ALGO="+algo)
			all = append(all, c)
		}
	case againstPeers:
		if t.Protected {
			all = []contender{weftContender(t, "weft", r.other), weftContender(t, checksummed, r.other)}
			all[0].env = append(all[0].env, "WEFT_ENCRYPT=always")
			all[1].env = append(all[1].env, "WEFT_ENCRYPT=off")
		}
		for _, p := range r.found {
			all = append(all, p.settings(t)...)
		}
	}
	return all
}

// share is the first table's part of the time left, by a rough cost of a round.
func share(left time.Duration, tables []*table) time.Duration {
	cost := func(t *table) float64 {
		bytesPerSecond := map[string]float64{"shm": 1e9, "socket": 5e8}[t.Transport]
		seconds := 0.3
		for _, c := range t.Cells {
			seconds += 0.04 + float64(c.Size)*float64(t.Ranks)/bytesPerSecond
		}
		if t.Against == againstPlain || t.Against == againstBuild {
			return seconds / 2 // two contenders
		}
		return seconds
	}
	total := 0.0
	for _, t := range tables {
		total += cost(t)
	}
	return time.Duration(float64(left) * cost(tables[0]) / total)
}

func (r *runner) measure(ctx context.Context, t *table, allowed time.Duration) error {
	start := time.Now()
	all := r.contenders(t)
	if len(all) == 1 || all[len(all)-1].name == checksummed {
		return errors.New("none of these peers can run it")
	}
	// From the middle, weft is as near in time to each rival as it can be.
	order := slices.Insert(slices.Clone(all[1:]), (len(all)-1)/2, all[0])
	for t.Rounds < r.rounds {
		roundStart := time.Now()
		if err := r.runRound(ctx, t, order); err != nil {
			return err
		}
		if r.limits && t.Against == againstPeers {
			var err error
			t.mark("limit", t.Rounds-1, during(func() { err = t.measureLimits(r.loopTime) }))
			if err != nil {
				return err
			}
		}
		if r.budget > 0 && t.Rounds >= 2 && time.Since(start)+time.Since(roundStart) > allowed {
			break
		}
	}
	fmt.Fprintf(r.log, "%s: %.0f s\n", t.title(), time.Since(start).Seconds())
	return nil
}

// runRound runs each contender once, and reverses order for the next round.
func (r *runner) runRound(ctx context.Context, t *table, order []contender) error {
	for _, c := range order {
		var err error
		t.mark(c.name, t.Rounds, during(func() { err = r.runOnce(ctx, t, c) }))
		if err != nil {
			return err
		}
	}
	for _, c := range t.Cells {
		c.retire(t.Rounds)
		if t.atNewDistance() {
			clear(c.retired) // other rivals may lead at this one
		}
	}
	slices.Reverse(order)
	t.Rounds++
	return nil
}

// runOnce runs one contender. A rival's failure is noted; weft's is an error.
func (r *runner) runOnce(ctx context.Context, t *table, c contender) error {
	cells := slices.DeleteFunc(slices.Clone(t.Cells), func(cell *cell) bool {
		return cell.retired[c.name] || c.covers != nil && !c.covers(cell)
	})
	if len(cells) == 0 {
		return nil
	}
	run := r.runPeer
	if c.isWeft {
		run = r.runWeft
	}
	times, err := run(ctx, t, c, cells)
	if (c.name == "weft" || c.name == checksummed) && err != nil || ctx.Err() != nil {
		return errors.Join(err, ctx.Err())
	}
	for i, took := range times {
		cells[i].record(c.name, t.Rounds, took)
	}
	if err != nil {
		// Weft refuses an algorithm that this job cannot use, which is no failure.
		if !strings.Contains(err.Error(), `WEFT_ALGO="`) {
			t.Failures = append(t.Failures, fmt.Sprintf("%s failed in round %d: %v", c.name, t.Rounds+1, err))
		}
		// It is given up where it failed, or everywhere if it did not even begin.
		cells = cells[len(times):]
		if len(times) > 0 {
			cells = cells[:min(len(cells), 1)]
		}
		for _, cell := range cells {
			cell.retired[c.name] = true
		}
	}
	return nil
}

// runPeer returns the times of the cells that the peer finished, in order.
func (r *runner) runPeer(ctx context.Context, t *table, c contender, cells []*cell) (times []timing, err error) {
	args := append(t.peerOptions(), fmt.Sprint(r.loopTime.Seconds()), strconv.Itoa(r.loops))
	for _, cell := range cells {
		args = append(args, fmt.Sprintf("%s:%d", cell.Collective, cell.Size))
	}
	out, err := r.execute(ctx, c, args, r.timeout(t, cells))
	times = parseTimes(string(out))
	if err == nil && len(times) < len(cells) {
		err = fmt.Errorf("%d times for %d cells", len(times), len(cells))
	}
	return times[:min(len(times), len(cells))], err
}

// parseTimes reads a peer's output, in which launchers print their notices too.
func parseTimes(out string) (times []timing) {
	for line := range strings.Lines(out) {
		var took timing
		if _, err := fmt.Sscanln(line, &took.clock, &took.cpu); err == nil {
			times = append(times, took)
		}
	}
	return times
}

// runWeft returns the times of all the cells, or an error.
func (r *runner) runWeft(ctx context.Context, t *table, c contender, cells []*cell) ([]timing, error) {
	// weft bench measures each collective at each size, and a barrier once.
	var names []string
	var sizes human.SizeList
	for _, cell := range cells {
		if !slices.Contains(names, cell.Collective) {
			names = append(names, cell.Collective)
		}
		if !slices.Contains(sizes, cell.Size) && cell.Collective != "barrier" {
			sizes = append(sizes, cell.Size)
		}
	}
	sizes = either(sizes, []human.Size{0})
	out, err := r.execute(ctx, c, []string{
		"--format=json", "--collective=" + strings.Join(names, ","), "--sizes=" + sizes.String(),
		fmt.Sprint("--loops=", r.loops), fmt.Sprint("--loop-time=", r.loopTime),
	}, r.timeout(t, t.Cells))
	if err != nil {
		return nil, err
	}
	var rows []bench.Row
	if err := json.Unmarshal(out, &rows); err != nil {
		return nil, err
	}
	var times []timing
	for _, cell := range cells {
		i := slices.IndexFunc(rows, func(row bench.Row) bool { return row.Collective == cell.Collective })
		if i >= 0 && cell.Collective != "barrier" {
			i += slices.Index(sizes, cell.Size)
		}
		if i < 0 || i >= len(rows) {
			return nil, fmt.Errorf("no row for %s of %v", cell.Collective, cell.Size)
		}
		if rows[i].Transport != t.Transport {
			return nil, fmt.Errorf("weft ran over %q, not %s", rows[i].Transport, t.Transport)
		}
		times = append(times, timing{rows[i].Time, rows[i].CPU})
	}
	return times, nil
}

// timeout is several times what a run of these cells should take.
func (r *runner) timeout(t *table, cells []*cell) time.Duration {
	const slowBytesPerSecond = 200e6
	total := 20 * time.Second
	for _, cell := range cells {
		moved := float64(cell.Size) * float64(t.Ranks) * float64(2+r.loops)
		total += 5*time.Duration(r.loops)*r.loopTime + time.Duration(moved/slowBytesPerSecond*float64(time.Second))
	}
	return total.Round(time.Second)
}

func (r *runner) execute(ctx context.Context, c contender, args []string, timeout time.Duration) ([]byte, error) {
	if c.launch != nil {
		return c.launch(args), nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no end after %v", timeout))
	defer cancel()
	cmd := exec.CommandContext(ctx, c.command[0], slices.Concat(c.command[1:], args)...)
	var stderr bytes.Buffer
	cmd.Env = append(os.Environ(), c.env...)
	cmd.Stderr = &stderr
	cmd.SysProcAttr = spawn.ProcAttr()
	// SIGTERM lets a launcher end its ranks, which it puts in groups of their own.
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	cmd.WaitDelay = 5 * time.Second
	start := time.Now()
	out, err := cmd.Output()
	if r.verbose {
		fmt.Fprintf(r.log, "%s %s\n  %.2f s: %s\n", strings.Join(c.env, " "), cmd, time.Since(start).Seconds(), bytes.Fields(out))
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return out, context.Cause(ctx)
	case err != nil:
		return out, fmt.Errorf("%w: %.600s", err, strings.Join(strings.Fields(stderr.String()), " "))
	}
	return out, nil
}
