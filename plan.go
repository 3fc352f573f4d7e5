package weft

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/transport"
)

// WritePlan writes how this communicator runs its calls: the order of its hosts and
// ranks, its channels and their ports, the algorithm for each collective and size, and
// the bytes to expect on each port. The format is "text", "json" or "svg", as for
// `weft plan`. It is no collective, and may be called at any time, from any goroutine.
func (c *Comm) WritePlan(w io.Writer, format string) error {
	if c.isNil() || w == nil {
		return &ArgumentError{Call: "WritePlan", Err: errors.New("the communicator or the writer is nil")}
	}
	v := view.New(c.engine.Planner(), c.engine.Host, nil)
	var out bytes.Buffer
	switch format {
	case "text":
		fmt.Fprintf(&out, "%s.\n", v.Title())
		v.AppendText(&out)
	case "svg":
		out.Write(v.Draw(v.Title()).SVG())
	case "json":
		return json.NewEncoder(w).Encode(v)
	default:
		return &ArgumentError{Call: "WritePlan", Err: fmt.Errorf("no format is named %q; use text, json or svg", format)}
	}
	_, err := out.WriteTo(w)
	return err
}

// savePlan has rank 0 write c.PlanFile, if that is set.
func (c *Config) savePlan(comm *Comm) error {
	if c.PlanFile == "" || comm.Rank() != 0 {
		return nil
	}
	format := strings.ToLower(strings.TrimPrefix(filepath.Ext(c.PlanFile), "."))
	if format != "json" && format != "svg" {
		format = "text"
	}
	file, err := createFresh(c.PlanFile)
	if err == nil {
		err = errors.Join(comm.WritePlan(file, format), file.Close())
	}
	if err != nil {
		return c.explain(&transport.SettingError{Name: "WEFT_PLAN_FILE", Value: c.PlanFile, Err: err})
	}
	return nil
}

// createFresh never overwrites, since a program may join several jobs: after plan.svg
// comes plan.2.svg. What is no plain file, such as /dev/stderr, is opened as it is.
func createFresh(path string) (*os.File, error) {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return os.OpenFile(path, os.O_WRONLY|os.O_APPEND|syscall.O_NONBLOCK, 0)
	}
	ext := filepath.Ext(path)
	name := path
	for n := 2; ; n++ {
		file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if !errors.Is(err, fs.ErrExist) {
			return file, err
		}
		name = fmt.Sprintf("%s.%d%s", strings.TrimSuffix(path, ext), n, ext)
	}
}
