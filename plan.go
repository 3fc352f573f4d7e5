package weft

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/weftccl/weft/internal/plan/view"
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
