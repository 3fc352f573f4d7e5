package settings

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/base/errs"
)

// parse reads one variable alone.
func parse(name, text string) Value {
	source := &Source{getenv: func(asked string) string { return map[string]string{name: text}[asked] }}
	row := slices.IndexFunc(Table, func(s Setting) bool { return slices.Contains(s.Names(), name) })
	return source.Get(Table[row].Name)
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	for _, c := range [][]string{ // the name, the value meant, and its spellings
		{"WEFT_REPRODUCIBLE", "true", "1", "TRUE", " yes\r", `"On"`, "'y'", "Enabled"},
		{"WEFT_REPRODUCIBLE", "false", "0", "False", "NO", "off", "disabled", "“n”"},
		{"WEFT_TRANSPORT", "shm,tcp", "SHM, tcp,", "shm tcp", `"shm;TCP"`, `"shm","tcp"`},
		{"WEFT_ALGO", "host-ring", "Host_Ring", ` "host-ring" `},
		{"WEFT_ALGO", "<nil>", "Auto", `""`},
		{"WEFT_TIMEOUT", "1m30s", "90s", "90 S", "90 sec", "90 Seconds", "1.5 min", "1 minute 30 secs", "90000 milliseconds", "90000ms"},
		{"WEFT_TIMEOUT", "2h0m0s", "2 hours", "2hr", "2H"},
		{"WEFT_TRACE", "<nil>", "off", "0", "False", "none"},
		{"WEFT_TRACE", "weft-trace", "1", "true", "ON"},
		{"WEFT_TRACE", "./Off", "./Off", `'./Off'`},
		{"WEFT_TOKEN", "Auto", "Auto\n", `"Auto"`},
		{"WEFT_SOCKET_IFNAME", "<nil>", "all"},
		{"WEFT_SOCKET_IFNAME", "^=lo, enP1", `"^=lo, enP1"`},
		{"WEFT_IB_HCA", "=mlx5_0:1,mlx5_1::2", "'=mlx5_0:1,mlx5_1::2'"},
		{"WEFT_IB_TC", "106", "106", "0x6A", `"106"`},
		{"WEFT_IB_GID_INDEX", "<nil>", "-1", "auto"},
		{"WEFT_IB_ADDR_FAMILY", "AF_INET6", "af_inet6", "IPv6"},
		{"WEFT_IB_TIMEOUT", "31", "0", "255"},
		{"WEFT_IB_PCI_RELAXED_ORDERING", "true", "1", "2", "on"},
		{"WEFT_NET_GDR_LEVEL", "PHB", "PHB", "phb", "3"},
		{"WEFT_NET_GDR_LEVEL", "SYS", "4", "5"},
		{"WEFT_NET_GDR_LEVEL", "LOC", "0", "Off", "none"},
		{"WEFT_WORKERS", "1", "1", "0", "OFF", "none"},
		{"WEFT_WORKERS", "16", "16", `"16"`},
		{"WEFT_WORKERS", "<nil>", "Auto", "default"},
		{"WEFT_NET_PLUGIN", "none", "NONE", "off"},
	} {
		for _, text := range c[2:] {
			if v := parse(c[0], text); v.plain() != c[1] || v.Err != nil || v.Warning != nil {
				t.Errorf("%s=%q is %s, %v, %v; want %s", c[0], text, v.plain(), v.Err, v.Warning, c[1])
			}
		}
	}
}

func TestLogLevels(t *testing.T) {
	for text, want := range map[string]slog.Level{"DEBUG": slog.LevelDebug, "1": slog.LevelInfo, "Warning": slog.LevelWarn, "error": slog.LevelError, "0": 99} {
		log := parse("WEFT_LOG", text).Parsed.(*slog.Logger)
		if log.Enabled(t.Context(), want-1) || log.Enabled(t.Context(), want) != (want != 99) {
			t.Errorf("%q does not give %v", text, want)
		}
	}
}

func TestWeftsNamesAreStrict(t *testing.T) {
	for _, set := range []string{
		"WEFT_TIMEOUT=30", "WEFT_TIMEOUT=0s", "WEFT_TIMEOUT=1 0s", "WEFT_TIMEOUT=1,5s", "WEFT_TIMEOUT=2 months", "WEFT_REPRODUCIBLE=2",
		"WEFT_TRANSPORT=,", "WEFT_LOG=loud", "WEFT_SOCKET_IFNAME=^", "WEFT_IB_GID_INDEX=256", "WEFT_IB_GID_INDEX=three", "WEFT_IB_HCA=mlx5_0:x",
		"WEFT_IB_TIMEOUT=1000", "WEFT_IB_ADDR_RANGE=10.0.0.1", "WEFT_IB_ADDR_FAMILY=4", "WEFT_IB_QPS_PER_CONNECTION=0", "WEFT_NET_PLUGIN= ,",
		"WEFT_NET_GDR_LEVEL=6", "WEFT_NET_GDR_LEVEL=DIS", "WEFT_NET_GDR_LEVEL=on", "WEFT_P2P_DISABLE=2", "WEFT_WORKERS=17", "WEFT_WORKERS=on",
	} {
		name, text, _ := strings.Cut(set, "=")
		if err := parse(name, text).Err; !errs.IsSetting(err) || !strings.HasPrefix(err.Error(), fmt.Sprintf("%s=%q: want ", name, text)) {
			t.Errorf("%s: got %v", set, err)
		}
	}
}

// The values are those of NCCL 2.30: strtoll with base 0, and then the width of the verbs field.
func TestNCCLsNamesFollowNCCL(t *testing.T) {
	const quiet, ignored, mended, meant = "", "is ignored", "following NCCL", "as meant"
	for _, c := range [][3]string{
		{"NCCL_IB_TIMEOUT=22", "22", quiet}, {"NCCL_IB_TIMEOUT=0", "31", quiet}, {"NCCL_IB_TIMEOUT=1000", "31", mended},
		{"NCCL_IB_TIMEOUT=-5", "31", mended}, {"NCCL_IB_TIMEOUT=22s", "22", mended}, {"NCCL_IB_RETRY_CNT=99999999999999999999", "255", mended},
		{"NCCL_IB_GID_INDEX=-1", "<nil>", quiet}, {"NCCL_IB_GID_INDEX=-7", "<nil>", ignored}, {"NCCL_IB_GID_INDEX=three", "0", mended},
		{"NCCL_IB_GID_INDEX=3,5", "3", mended}, {"NCCL_IB_GID_INDEX=010", "8", quiet}, {"NCCL_IB_GID_INDEX=08", "0", mended},
		{`NCCL_IB_GID_INDEX="3"`, "3", meant}, {"NCCL_IB_GID_INDEX=auto", "<nil>", meant},
		{"NCCL_IB_TC=362", "106", mended}, {"NCCL_IB_SL=-1", "<nil>", quiet}, {"NCCL_IB_PKEY=0x10001", "1", mended},
		{"NCCL_IB_QPS_PER_CONNECTION=0", "1", mended}, {"NCCL_IB_ROCE_VERSION_NUM=3", "<nil>", ignored},
		{"NCCL_IB_DISABLE=2", "true", mended}, {"NCCL_IB_DISABLE=maybe", "false", mended}, {"NCCL_IB_DISABLE=true", "true", meant}, {"NCCL_IB_DISABLE=false", "false", quiet},
		{"NCCL_IB_ADAPTIVE_ROUTING=-2", "<nil>", quiet}, {"NCCL_IB_ADAPTIVE_ROUTING=-1", "true", mended}, {"NCCL_IB_PCI_RELAXED_ORDERING=3", "false", mended},
		{"NCCL_IB_ADDR_FAMILY=6", "AF_INET", mended}, {"NCCL_IB_ADDR_RANGE=10.0.0.0/40", "<nil>", ignored},
		{"NCCL_IB_HCA=^=a:1x,:2,b::x,c:1:2:3:4", "^=a:1,,b,c:1", mended}, {"NCCL_IB_HCA=mlx5_0:1,mlx5_1", "mlx5_0:1,mlx5_1", quiet},
		{"NCCL_SOCKET_IFNAME=e", "<nil>", ignored}, {"NCCL_SOCKET_IFNAME=,,", "<nil>", ignored}, {`NCCL_SOCKET_IFNAME="eth0"`, "eth0", meant},
		{"NCCL_P2P_DISABLE=1", "true", quiet}, {"NCCL_P2P_DISABLE=2", "false", mended}, {"NCCL_NET_GDR_LEVEL=off", "LOC", meant},
		{"NCCL_NET_GDR_LEVEL=0", "LOC", quiet}, {"NCCL_NET_GDR_LEVEL=2", "PXB", quiet}, {"NCCL_NET_GDR_LEVEL=10", "SYS", mended},
		{"NCCL_NET_GDR_LEVEL=PIX", "PIX", quiet}, {"NCCL_NET_GDR_LEVEL=pix", "PIX", meant}, {"NCCL_NET_GDR_LEVEL=-1", "<nil>", ignored},
		{"NCCL_TOPO_FILE=/no/such.xml", "<nil>", ignored}, {"NCCL_NET_PLUGIN=,", "none", mended}, {"NCCL_NET_PLUGIN=None", "none", quiet},
	} {
		name, text, _ := strings.Cut(c[0], "=")
		v := parse(name, text)
		if v.Err != nil || v.plain() != c[1] || (v.Warning == nil) != (c[2] == quiet) || !strings.Contains(fmt.Sprint(v.Warning), c[2]) {
			t.Errorf("%s is %s, %v, %v; want %q", c[0], v.plain(), v.Err, v.Warning, c[1:])
		}
	}
}

// machine lays out NCCL's files, and returns their folder and a getenv with HOME there.
func machine(t testing.TB, files, env map[string]string) (string, func(string) string) {
	dir := t.TempDir()
	system, topology := systemFile, defaultTopology
	t.Cleanup(func() { systemFile, defaultTopology = system, topology })
	systemFile, defaultTopology = dir+"/etc.conf", dir+"/virtual.xml"
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir, func(name string) string {
		if name == "HOME" {
			return dir
		}
		return strings.ReplaceAll(env[name], "DIR", dir)
	}
}

func TestOrderOfSources(t *testing.T) {
	files := map[string]string{
		"etc.conf":   "NCCL_IB_HCA=etc\nNCCL_IB_TC=1\nNCCL_IB_SL=1\nWEFT_IB_PKEY=1\nNCCL_IB_PKEY=2\n",
		".nccl.conf": "export NCCL_IB_TC=9\nNCCL_IB_HCA=home\nNCCL_IB_HCA=again\nNCCL_IB_SL=\n",
		"site.conf":  "NCCL_IB_HCA=site\n",
	}
	for _, c := range [][3]string{
		{"", "WEFT_IB_HCA", `NCCL_IB_HCA="home" (from /.nccl.conf:2)`},
		{"", "WEFT_IB_TC", `NCCL_IB_TC="1" (from /etc.conf:2)`},
		{"", "WEFT_IB_SL", ""},
		{"", "WEFT_IB_PKEY", `WEFT_IB_PKEY="1" (from /etc.conf:4)`},
		{"NCCL_IB_PKEY=3", "WEFT_IB_PKEY", `NCCL_IB_PKEY="3" (from the environment)`},
		{"NCCL_CONF_FILE=DIR/site.conf", "WEFT_IB_HCA", `NCCL_IB_HCA="site" (from /site.conf:1)`},
		{"NCCL_CONF_FILE=DIR/site.conf", "WEFT_IB_SL", `NCCL_IB_SL="1" (from /etc.conf:3)`},
		{"NCCL_CONF_FILE=DIR/missing", "WEFT_IB_HCA", `NCCL_IB_HCA="etc" (from /etc.conf:1)`},
		{"NCCL_IB_HCA=", "WEFT_IB_HCA", ""},
		{"WEFT_NCCL_FILES=off", "WEFT_IB_HCA", ""},
		{"WEFT_TOKEN=secret", "WEFT_TOKEN", "WEFT_TOKEN is set (from the environment)"},
	} {
		t.Run(c[0], func(t *testing.T) {
			name, text, _ := strings.Cut(c[0], "=")
			if name != "" {
				t.Setenv(name, text)
			}
			dir, getenv := machine(t, files, map[string]string{name: text})
			source := Open(getenv)
			v := source.Get(c[1])
			if got := strings.ReplaceAll(v.String(), dir, ""); got != c[2] && c[2]+v.Name != "" {
				t.Errorf("%s: got %s, want %s", c[1], got, c[2])
			}
			if (source.Warnings != nil) != strings.HasSuffix(text, "missing") {
				t.Errorf("warnings: %v", source.Warnings)
			}
		})
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	for text, seenByNCCL := range map[string]bool{
		"# site\r\n\r\nNCCL_IB_TC=7\r\n": true, "NCCL_DEBUG=INFO\nNCCL_IB_TC=7": true, "NCCL_IB_TC=7 # café\xe9\n": true, "#NCCL_IB_TC=1\nNCCL_IB_TC= 7\n": true,
		"\ufeffNCCL_IB_TC=7\n": false, "  NCCL_IB_TC = 7\n": false, "export NCCL_IB_TC=7\n": false, "NCCL_IB_TC=\"7\"\n": false, "# old\rNCCL_IB_TC=7\r": false,
		"\xff\xfe" + strings.Join(strings.Split("NCCL_IB_TC=7\r\n", ""), "\x00") + "\x00": false,
	} {
		_, getenv := machine(t, map[string]string{"etc.conf": text}, nil)
		source := Open(getenv)
		if v := source.Get("WEFT_IB_TC"); v.Parsed != 7 || (v.Warning == nil) != seenByNCCL || source.Warnings != nil {
			t.Errorf("%q: got %v, %v, %v", text, v.Parsed, v.Warning, source.Warnings)
		}
	}
}

func TestFilesThatCannotBeRead(t *testing.T) {
	files := map[string]string{"huge": strings.Repeat("#", maxFileBytes+1), "yaml": "# x\nNCCL_IB_TC: 7\nNCCL_IB_SL: 1\n"}
	for name, want := range map[string]string{"huge": "1 MiB", "": "plain file", "yaml": "yaml:2 is not of the form"} {
		_, getenv := machine(t, files, map[string]string{"NCCL_CONF_FILE": "DIR/" + name})
		if got := Open(getenv).Warnings; len(got) != 1 || !strings.Contains(got[0].Error(), want) {
			t.Errorf("%q: got %v, want %q", name, got, want)
		}
	}
}

func TestDefaultTopology(t *testing.T) {
	const sound = `<system version="1"><cpu numaid="0"/></system>`
	for _, c := range [][4]string{ // the file, a variable, its value, and the file used
		{sound, "", "", "/virtual.xml"}, {"<system", "", "", "<nil>"}, {sound, "WEFT_TOPO_FILE", "none", "<nil>"},
		{sound, "WEFT_TOPO_FILE", "/mine", "/mine"}, {sound, "NCCL_TOPO_FILE", "/no/such", "<nil>"}, {sound, "WEFT_NCCL_FILES", "0", "<nil>"},
	} {
		dir, getenv := machine(t, map[string]string{"virtual.xml": c[0]}, map[string]string{c[1]: c[2]})
		if v := Open(getenv).Get("WEFT_TOPO_FILE"); strings.TrimPrefix(v.plain(), dir) != c[3] || v.Err != nil {
			t.Errorf("%q: got %s, %v", c, v.plain(), v.Err)
		}
	}
}

func TestFillAndExplain(t *testing.T) {
	got := struct {
		HCA   string `setting:"WEFT_IB_HCA"`
		GID   *int   `setting:"WEFT_IB_GID_INDEX"`
		Trace string `setting:"WEFT_TRACE"`
		Topo  string `setting:"WEFT_TOPO_FILE"`
	}{HCA: "program's", Trace: "program's", Topo: "program's"}
	_, getenv := machine(t, map[string]string{"etc.conf": "NCCL_IB_HCA=file\nNCCL_IB_GID_INDEX=0x3\n"},
		map[string]string{"WEFT_TRACE": "off", "NCCL_TOPO_FILE": "/no/such"})
	var log strings.Builder
	given, err := new(Given).Fill(&got, getenv, slog.New(slog.NewTextHandler(&log, nil)))
	if err != nil || got.HCA != "program's" || *got.GID != 3 || got.Trace != "" || got.Topo != "program's" || !strings.Contains(log.String(), "/no/such") {
		t.Fatalf("got %+v, %v and the log %q", got, err, &log)
	}
	err = given.Explain(fmt.Errorf("opening: %w", &errs.SettingError{Name: "WEFT_IB_GID_INDEX", Value: "3", Err: io.EOF}))
	if want := `NCCL_IB_GID_INDEX="0x3": EOF (from ` + systemFile + ":2)"; err.Error() != want || !errors.Is(err, io.EOF) || !ForNCCL(err) {
		t.Errorf("got %v, want %s", err, want)
	}
	if err := given.Explain(&errs.SettingError{Name: "WEFT_IB_GID_INDEX", Value: "4", Err: io.EOF}); ForNCCL(err) {
		t.Errorf("a value that the program changed is quoted as %v", err)
	}
}

func TestTheSettingsPageMatchesTheTable(t *testing.T) {
	page, err := os.ReadFile("../../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	rows := map[string]string{}
	for _, m := range regexp.MustCompile("(?m)^\\| `((?:WEFT|NCCL)_\\w+)`( †)? \\| ([^|]*) \\|").FindAllStringSubmatch(string(page), -1) {
		rows[m[1]] = fmt.Sprint("shared ", m[2] != "", ", default ", strings.Trim(m[3], "`"))
	}
	for _, s := range Table {
		if want := fmt.Sprint("shared ", s.Shared, ", default ", s.Default); rows[s.Name] != want {
			t.Errorf("%s: the page has %q, and the table %q", s.Name, rows[s.Name], want)
		}
		delete(rows, s.Name)
	}
	if len(rows) > 0 {
		t.Errorf("only on the page: %v", rows)
	}
}

func FuzzValue(f *testing.F) {
	for _, seed := range []string{"0x1f", `"30 s"`, "^=mlx5_0:1,:x", "fd00::/8", "-2"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, s := range Table {
			if v := parse(s.Name, text); v.Err != nil && v.Parsed != nil {
				t.Errorf("%v is both refused and taken", v)
			}
			if !s.Shared || s.Name == "WEFT_TOPO_FILE" { // which would open any path
				continue
			}
			// Whatever is made of a value under NCCL's name is one that weft's would take.
			v := parse(s.Names()[1], text)
			if _, ok := s.Type.parse(v.plain()); v.Err != nil || v.Parsed != nil && !ok {
				t.Errorf("%v is %s, %v", v, v.plain(), v.Err)
			}
		}
	})
}

func FuzzFile(f *testing.F) {
	f.Add("# x\r\nexport NCCL_IB_HCA = 'a' # b\nNCCL_IB_TC=1")
	_, getenv := machine(f, nil, nil)
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(systemFile, []byte("NCCL_IB_SL=5\n"+text), 0o600); err != nil {
			t.Fatal(err)
		}
		source := Open(getenv)
		if len(source.Warnings) > 1 || source.Get("WEFT_IB_HCA").Err != nil && !strings.Contains(text, "WEFT_") {
			t.Errorf("got %v, %v", source.Warnings, source.Get("WEFT_IB_HCA").Err)
		}
		if v := source.Files["NCCL_IB_SL"]; v.Text != "5" && len(text) < maxFileBytes/2 {
			t.Errorf("the first line gives %v", v)
		}
	})
}
