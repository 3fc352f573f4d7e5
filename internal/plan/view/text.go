package view

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/sched"
)

const (
	// ListedRanks is how many ranks of a host are spelt out.
	ListedRanks = 16

	shownHosts = 4
)

// table is a part of the text and of the picture. Its first row is the heading.
type table struct {
	title string
	rows  [][]string
}

// Title sums up the job.
func (v *Plan) Title() string {
	return fmt.Sprintf("%s on %s", human.Count(v.ranks, "rank"), human.Count(len(v.Layout), "host"))
}

// AppendText writes the plan's tables for people. A large job shows its first hosts.
func (v *Plan) AppendText(out *bytes.Buffer) {
	for _, t := range slices.Concat([]table{v.hostTable(), v.levelTable(), v.channelTable()}, v.callTables()) {
		var lines []string
		for _, row := range t.rows {
			for i := range row {
				row[i] = human.Printable(row[i])
			}
			lines = append(lines, strings.Join(row, "\t"))
		}
		human.Section(out, t.title, lines)
	}
}

func (v *Plan) shown() []Host { return v.Layout[:min(len(v.Layout), shownHosts)] }

func (v *Plan) hostTable() table {
	t := table{"Hosts, in ring order", [][]string{{"host", "ranks", "at", "network", "location"}}}
	for _, h := range v.shown() {
		network := "-"
		if h.Transport != "" {
			network = fmt.Sprintf("%s, %s GB/s", h.Transport, human.GBs(h.GBs))
		}
		t.rows = append(t.rows, []string{h.Name, RankList(h.Ranks), placeList(h.Places), network, h.Location})
	}
	if more := len(v.Layout) - len(v.shown()); more > 0 {
		t.rows = append(t.rows, []string{fmt.Sprintf("and %d more", more)})
	}
	return t
}

// placeList names each place once, and a run of one kind as in "GPU 0 1 2".
func placeList(places []string) string {
	var words []string
	var last string
	for _, place := range slices.Compact(slices.Clone(places)) {
		kind, index, _ := strings.Cut(place, " ")
		if kind != last {
			words = append(words, kind)
		}
		words = append(words, index)
		last = kind
	}
	if len(words) > ListedRanks+1 {
		words = append(words[:ListedRanks+1], "...")
	}
	return strings.Join(words, " ")
}

func (v *Plan) levelTable() table {
	if len(v.Levels) == 0 {
		return table{}
	}
	t := table{"Levels of the network, widest first, with the worst link out of a group", [][]string{{"groups", "GB/s", "latency"}}}
	for _, level := range v.Levels {
		row := []string{fmt.Sprint(level.Groups), "unknown", "unknown"}
		if level.GBs > 0 {
			row[1] = human.GBs(level.GBs)
		}
		if level.LatencyUS > 0 {
			row[2] = microseconds(level.LatencyUS)
		}
		t.rows = append(t.rows, row)
	}
	return t
}

func microseconds(us float64) string { return human.Duration(time.Duration(us * 1000)) }

// RankList spells out a few ranks in their order, and sums up many.
func RankList(ranks []int) string {
	if len(ranks) > ListedRanks {
		return human.Spans(ranks)
	}
	return strings.Trim(fmt.Sprint(ranks), "[]")
}

const channelsTitle = "Channels between hosts, with the rank and the ports that carry each"

func (v *Plan) channelTable() table {
	if len(v.Shares) == 0 {
		return table{}
	}
	t := table{channelsTitle, [][]string{{"#", "share"}}}
	for _, h := range v.shown() {
		t.rows[0] = append(t.rows[0], h.Name)
	}
	for channel := range v.Shares {
		row := []string{fmt.Sprint(channel), v.share(channel)}
		for _, h := range v.shown() {
			c := h.Channels[channel]
			row = append(row, fmt.Sprintf("%d > %s", c.Owner, strings.Join(c.Ports, "+")))
		}
		t.rows = append(t.rows, row)
	}
	return t
}

func (v *Plan) share(channel int) string {
	sum := 0
	for _, share := range v.Shares {
		sum += share
	}
	return fmt.Sprintf("%d/%d", v.Shares[channel], sum)
}

func (v *Plan) callTables() []table {
	allReduce := table{"Allreduce on host memory (times are a model's)", [][]string{{"size", "algorithm", "time", "why"}}}
	others := table{"The other collectives; a barrier runs by " + v.Of(sched.Barrier)[0].Algorithm, [][]string{{"size"}}}
	for c := sched.AllReduce + 1; c < sched.Barrier; c++ {
		others.rows[0] = append(others.rows[0], c.String())
	}
	var traffic []table
	for i, call := range v.Of(sched.AllReduce) {
		size := human.Size(call.Bytes).String()
		allReduce.rows = append(allReduce.rows, []string{size, call.Algorithm, microseconds(call.TimeUS), call.Why})
		row := []string{size}
		for c := sched.AllReduce + 1; c < sched.Barrier; c++ {
			row = append(row, v.Of(c)[i].Algorithm+" "+microseconds(v.Of(c)[i].TimeUS))
		}
		others.rows = append(others.rows, row)
		if call.Ports != nil {
			traffic = append(traffic, v.trafficTable(i))
		}
	}
	return append([]table{allReduce, others}, traffic...)
}

// trafficTable shows the ports' bytes for the calls of one size, as parts of that size.
func (v *Plan) trafficTable(size int) table {
	first := v.Of(sched.AllReduce)[size]
	t := table{
		fmt.Sprintf("Bytes sent/received on each port, in units of a call's %v, with rank 0 as the root", human.Size(first.Bytes)),
		[][]string{{"host", "port"}},
	}
	for _, b := range first.Ports {
		if slices.ContainsFunc(v.shown(), func(h Host) bool { return h.Name == b.Host }) {
			t.rows = append(t.rows, []string{b.Host, b.Port})
		}
	}
	unit := float64(max(first.Bytes, 1))
	for c := range sched.Barrier {
		t.rows[0] = append(t.rows[0], c.String())
		for i, b := range v.Of(c)[size].Ports[:len(t.rows)-1] {
			t.rows[i+1] = append(t.rows[i+1], fmt.Sprintf("%.2f/%.2f", float64(b.Sent)/unit, float64(b.Received)/unit))
		}
	}
	return t
}
