package weftcmd

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weftccl/weft/internal/host/settings"
)

// format is the value of a --format flag.
type format struct {
	name    string
	choices []string
}

// addFormatFlag offers text, which is the default, JSON and any others.
func addFormatFlag(cmd *cobra.Command, others ...string) *format {
	f := &format{"text", append([]string{"text", "json"}, others...)}
	cmd.Flags().Var(f, "format", f.want())
	return f
}

func (f *format) want() string {
	last := len(f.choices) - 1
	return strings.Join(f.choices[:last], ", ") + " or " + f.choices[last]
}

func (f *format) String() string { return f.name }
func (*format) Type() string     { return "format" }

func (f *format) Set(value string) error {
	f.name = strings.ToLower(settings.Clean(value))
	if !slices.Contains(f.choices, f.name) {
		return errors.New("want " + f.want())
	}
	return nil
}

func (f *format) write(w io.Writer, value any, asText func(io.Writer) error) error {
	if f.name == "text" {
		return asText(w)
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// duration is a flag that reads as the settings do.
type duration time.Duration

func (d *duration) String() string { return time.Duration(*d).String() }
func (*duration) Type() string     { return "duration" }

func (d *duration) Set(value string) (err error) {
	*(*time.Duration)(d), err = settings.ParseDuration(settings.Clean(value))
	return err
}

// addPathFlag hands each value of the flag to set. It stops an unset shell variable,
// as in --xml "$FILE", from passing this machine off as the one asked for.
func addPathFlag(cmd *cobra.Command, name, usage string, set func(string)) {
	cmd.Flags().Func(name, usage, func(path string) error {
		if path == "" {
			return fmt.Errorf("--%s is empty; give a path, or leave it out to read this machine", name)
		}
		set(path)
		return nil
	})
}
