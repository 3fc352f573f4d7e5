package trace

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

func must[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		if err != nil {
			tb.Fatal(err)
		}
		return value
	}
}

func parse(t *testing.T, text []byte) []record {
	t.Helper()
	var lines []record
	if err := json.Unmarshal(text, &lines); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return lines
}

// writeJob records 4 ranks on 2 hosts. The second host's clock is a minute ahead.
func writeJob(t *testing.T, name string, late func(seq int) int) string {
	t.Helper()
	dir := t.TempDir()
	base := time.Now().Add(time.Second)
	for rank := range 4 {
		w := must(Open(dir, rank, fmt.Sprint("host", rank/2)))(t)
		for seq := 1; seq <= 20; seq++ {
			start := base.Add(time.Duration(seq)*time.Second + time.Duration(rank/2)*time.Minute)
			end := start.Add(11 * time.Millisecond)
			if rank == late(seq) {
				start = start.Add(10 * time.Millisecond)
			}
			w.Record(Event{Comm: 1<<63 + 1, Seq: uint64(seq), Name: name, Bytes: 4, Peer: -1, Start: start, End: end})
		}
		must(0, w.Close())(t)
	}
	return dir
}

func TestNamesTheStragglerWhateverTheClocks(t *testing.T) {
	job := must(Load(writeJob(t, "AllReduce", func(int) int { return 1 })))(t)
	if job.Straggler == nil || *job.Straggler != 1 || job.Ranks[1].Last != 20 || job.Ranks[1].Delay != 200*time.Millisecond {
		t.Fatalf("%+v", job)
	}
	var text, merged bytes.Buffer
	must(0, job.WriteText(&text))(t)
	if !strings.Contains(text.String(), `wait for rank 1 on "host0"`) || !strings.Contains(text.String(), `"host1" is off`) {
		t.Error(&text)
	}
	must(0, job.Merge(&merged))(t)
	var ends []float64
	for _, l := range parse(t, merged.Bytes()) {
		if l.Args.Seq == 7 {
			ends = append(ends, float64(l.Ts+l.Dur))
		}
	}
	if len(ends) != 4 || max(ends[3]-ends[0], ends[0]-ends[3]) > 1000 {
		t.Errorf("call 7 ends at %v µs", ends)
	}
}

func TestBlamesNobodyWithoutCause(t *testing.T) {
	for _, dir := range []string{
		writeJob(t, "AllReduce", func(seq int) int { return seq % 4 }),
		writeJob(t, "AllReduce", func(int) int { return -1 }),
		writeJob(t, "Broadcast", func(int) int { return 0 }), // A root is quick, not late.
	} {
		if job := must(Load(dir))(t); job.Straggler != nil {
			t.Errorf("blamed rank %d: %+v", *job.Straggler, job.Ranks)
		}
	}
}

func TestSaysThatATraceIsMissing(t *testing.T) {
	dir := writeJob(t, "AllReduce", func(int) int { return 1 })
	must(0, os.Remove(filepath.Join(dir, "rank-1.json")))(t)
	var text bytes.Buffer
	must(0, must(Load(dir))(t).WriteText(&text))(t)
	if !strings.Contains(text.String(), "lacks the traces of at least 1 ") {
		t.Error(&text)
	}
}

func TestCrashedHostLeavesAReadableTrace(t *testing.T) {
	dir := writeJob(t, "AllReduce", func(int) int { return 1 })
	path := filepath.Join(dir, "rank-2.json")
	text := must(os.ReadFile(path))(t)
	must(0, os.WriteFile(path, append(text[:len(text)/2], make([]byte, 2*maxEvent)...), 0o600))(t)
	if job := must(Load(dir))(t); job.Straggler == nil || !job.Ranks[2].Unfinished || job.Ranks[2].Calls < 5 {
		t.Errorf("%+v", job)
	}
}

func TestResavedTraceIsReadWhole(t *testing.T) {
	dir := writeJob(t, "AllReduce", func(int) int { return 1 })
	path := filepath.Join(dir, "rank-2.json")
	var indented bytes.Buffer
	must(0, json.Indent(&indented, must(os.ReadFile(path))(t), "\r", "\t"))(t)
	utf16 := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	must(0, os.WriteFile(path, must(utf16.Bytes(bytes.Replace(indented.Bytes(), []byte("]"), []byte(",]"), 1)))(t), 0o600))(t)
	if r := must(Load(dir))(t).Ranks[2]; r.Calls != 20 || r.Unfinished {
		t.Errorf("%+v", r)
	}
}

func TestNumbersAsScriptsSaveThem(t *testing.T) {
	for _, fields := range []string{`"ts":"1.5","dur":"2","args":{"comm":"0","seq":"3","bytes":"8"}`, `"ts":15e-1,"dur":2.0,"args":{"comm":"0","seq":3.0,"bytes":8.0}`} {
		var got call
		text := "[" + string(processLine(0, "h", 1)) + `,{"name":" AllReduce ","ph":"X",` + fields + "}]"
		h := must(read(strings.NewReader(text), func(_ *header, c call) { got = c }))(t)
		if got.Start.Sub(h.origin) != 1500 || got.End.Sub(got.Start) != 2000 || got.Seq != 3 || got.Bytes != 8 || !synchronizes(&got.Event) {
			t.Errorf("%s: read as %+v", fields, got)
		}
	}
}

func TestKilledRankLeavesAReadableTrace(t *testing.T) {
	dir := t.TempDir()
	w := must(Open(dir, 3, "a \"host\"\n"))(t)
	defer w.Close()
	now := time.Now()
	w.Record(Event{Name: "Send", Detail: "</script>\x00\xff", Peer: 2, Start: now, End: now.Add(1234)})
	path := filepath.Join(dir, "rank-3.json")
	var text []byte
	for deadline := time.Now().Add(20 * time.Second); !bytes.Contains(text, []byte("Send")) && time.Now().Before(deadline); {
		time.Sleep(flushDelay / 10)
		text = must(os.ReadFile(path))(t)
	}
	if lines := parse(t, append(bytes.Clone(text), ']')); len(lines) != 2 || lines[1].Dur != 1.234 || *lines[1].Args.Peer != 2 {
		t.Fatalf("%s", text)
	}
	must(0, os.WriteFile(path, append(text, ",\n{\"name\":\"All"...), 0o600))(t)
	if r := must(Load(dir))(t).Ranks[0]; r.Calls != 1 || !r.Unfinished || r.Host != "a \"host\"\n" {
		t.Errorf("%+v", r)
	}
}

func TestOverlappingCallsGetTheirOwnRows(t *testing.T) {
	dir := t.TempDir()
	must(0, must(Open(dir, 0, "h"))(t).Close())(t)
	w := must(Open(dir, 0, "h"))(t)
	var wg sync.WaitGroup
	now := time.Now()
	for range 8 {
		wg.Go(func() { w.Record(Event{Name: "Recv", Start: now, End: now.Add(time.Second)}) })
	}
	wg.Wait()
	must(0, w.Close())(t)
	rows := map[int]bool{}
	for _, l := range parse(t, must(os.ReadFile(filepath.Join(dir, "rank-0.2.json")))(t))[1:] {
		rows[int(l.Tid)] = true
	}
	if len(rows) != 8 {
		t.Errorf("%d rows", len(rows))
	}
}

func TestRecordAllocatesNothingAndStopsAtTheLimit(t *testing.T) {
	dir := t.TempDir()
	w := must(Open(dir, 0, "h"))(t)
	w.limit = 1 << 20
	e := Event{Name: "AllReduce", Detail: "float32 sum", Start: time.Now(), End: time.Now()}
	if allocs := testing.AllocsPerRun(20_000, func() { w.Record(e) }); allocs > 0 {
		t.Errorf("%v allocations", allocs)
	}
	if err := w.Close(); err == nil || !strings.Contains(err.Error(), "limit of 1 MiB") {
		t.Errorf("got %v", err)
	}
	if n := len(parse(t, must(os.ReadFile(filepath.Join(dir, "rank-0.json")))(t))); n > 10_000 {
		t.Errorf("%d events", n)
	}
}

func TestBadFoldersAreExplained(t *testing.T) {
	for content, want := range map[string]string{
		"":                                     "WEFT_TRACE",
		"hello\nworld":                         "rank-0.json: event 1",
		"// note\n[]":                          "not valid JSON",
		`[{"ts":null}]`:                        "found null where a number belongs",
		`[{"pid":0.5}]`:                        "found 0.5 where a whole number belongs",
		"[]\n[]":                               "more follows",
		"{}":                                   "not a trace",
		`["` + strings.Repeat("x", 3*maxEvent): "limit of 1 MiB",
		"[\n" + string(processLine(0, "h", 1)) + ",\n{\"ph\":\"X\",\"ts\":1e99},\n]": "rank-0.json: event 2",
	} {
		dir := t.TempDir()
		must(0, os.WriteFile(filepath.Join(dir, "rank-0.json"), []byte(content), 0o600))(t)
		if _, err := Load(dir); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", content, err, want)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(appendCall(append([]byte("[\n"), processLine(1, "h", 5)...), &Event{Name: "Barrier", Seq: 1}, 1, 0, 5, 7))
	f.Fuzz(func(t *testing.T, text []byte) {
		_, _ = read(bytes.NewReader(text), func(h *header, c call) {
			if again := appendCall(nil, &c.Event, h.rank, c.track, c.Start.Sub(h.origin), c.End.Sub(c.Start)); !json.Valid(again[1:]) {
				t.Errorf("rewritten as %s", again)
			}
		})
	})
}
