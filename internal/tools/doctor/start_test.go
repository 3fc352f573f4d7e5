package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/launch"
	"github.com/weftccl/weft/internal/testing/testrank"
)

func problems(r *Report) (texts []string) {
	for _, f := range r.Findings {
		if f.Level == Problem {
			texts = append(texts, f.Text)
		}
	}
	return texts
}

func wantProblem(t *testing.T, r *Report, want string) {
	t.Helper()
	if got := problems(r); (want == "") != (got == nil) || !strings.Contains(fmt.Sprint(got), want) {
		t.Errorf("got the problems %q, want %q", got, want)
	}
}

func TestWhatWouldStopJoinIsAProblem(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	check := func(want string, environ ...string) {
		t.Helper()
		wantProblem(t, CheckHost(t.Context(), append(environ, noFiles, "WEFT_SOCKET_IFNAME=lo")), want)
	}
	check("", "WEFT_TRACE="+home+"/new/folder")
	if left, _ := filepath.Glob(home + "/[^.]*"); left != nil {
		t.Errorf("the check left %q", left)
	}
	token := filepath.Join(home, ".weft", "token")
	check("no trace can be written", "WEFT_TRACE="+token+"/traces")
	check("no port is free", fmt.Sprint("WEFT_PORT_RANGE=", testrank.Port(t)))
	if err := os.Chmod(token, 0o644); err != nil {
		t.Fatal(err)
	}
	check("open to other users")
	check("", "WEFT_TOKEN=set")

	r := &Report{}
	r.checkFileLimit(20)
	r.checkFileLimit(1024)
	wantFindings(t, r, "problem 20 open files", "note 1024 open files")
}

func TestOneRanksSettingIsTheJobsProblem(t *testing.T) {
	for odd, want := range map[string]string{
		"WEFT_ALGO=tree": "differ in WEFT_ALGO", "WEFT_REPRODUCIBLE=1": "differ in WEFT_REPRODUCIBLE",
		"WEFT_SOCKET_IFNAME=nothing": "selects no usable interface", "WEFT_TRACE=/dev/null/x": "no trace can be written",
	} {
		t.Run(odd, func(t *testing.T) {
			t.Parallel()
			addr := testrank.Addr(t)
			testrank.Each(2, func(rank int) {
				environ := []string{noFiles, "WEFT_TOKEN=set", odd}[:2+rank]
				if r := CheckJob(t.Context(), launch.Job{Rank: rank, Size: 2, Addr: addr}, environ, new(strings.Builder)); rank == 0 {
					wantProblem(t, r, want)
				}
			})
		})
	}
}

func TestSettingsThatStopJoinLateAreProblems(t *testing.T) {
	dir := t.TempDir()
	for environ, want := range map[string]string{
		"WEFT_PLAN_FILE=" + dir + "/plan.svg":         "",
		"WEFT_PLAN_FILE=/dev/null":                    "",
		"WEFT_PLAN_FILE=" + dir:                       "no plan can be saved",
		"WEFT_PLAN_FILE=" + dir + "/missing/plan.svg": "no plan can be saved",
		"WEFT_ALGO=ring WEFT_REPRODUCIBLE=1":          "rank order",
		"WEFT_ALGO=star WEFT_REPRODUCIBLE=1":          "",
	} {
		wantProblem(t, CheckHost(t.Context(), append(strings.Fields(environ), noFiles, "WEFT_TOKEN=set", "WEFT_SOCKET_IFNAME=lo")), want)
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("the check left %v", left)
	}
}
