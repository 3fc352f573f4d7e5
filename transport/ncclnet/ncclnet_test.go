package ncclnet

import (
	"cmp"
	"log/slog"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/base/errs"
	"github.com/weftccl/weft/transport"
)

func readOptions(env map[string]string) (o Options, err error) {
	env["WEFT_NCCL_FILES"] = "0"
	err = o.ReadSettings(func(name string) string { return env[name] })
	return o, err
}

func TestReadSettings(t *testing.T) {
	for _, ours := range []string{"", "ours"} {
		got, err := readOptions(map[string]string{"WEFT_NET_PLUGIN": ours, "NCCL_NET_PLUGIN": "theirs", "NCCL_ROOT": "/a", "NCCL_ROOT_DIR": "/b"})
		if want := (Options{Plugin: cmp.Or(ours, "theirs"), Root: "/a", rootDir: "/b", given: got.given}); err != nil || got != want {
			t.Errorf("got %+v, %v; want %+v", got, err, want)
		}
	}
}

func TestOnlyWeftsNameMakesAMissingPluginFatal(t *testing.T) {
	for name, fatal := range map[string]bool{"WEFT_NET_PLUGIN": true, "NCCL_NET_PLUGIN": false} {
		o, err := readOptions(map[string]string{name: "/no/such.so"})
		if err != nil {
			t.Fatal(err)
		}
		var log strings.Builder
		_, err = New(o).Open(t.Context(), transport.Env{Log: slog.New(slog.NewTextHandler(&log, nil))})
		if err == nil || errs.IsSetting(err) != fatal || strings.Contains(log.String(), name) == fatal {
			t.Errorf("%s: got %v and the log %q", name, err, &log)
		}
	}
}
