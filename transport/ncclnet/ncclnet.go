// Package ncclnet carries weft's traffic over an NCCL network plugin, for
// fabrics whose vendor ships nothing else. It loads plugins of version 8 to 12
// and needs no GPU, no NCCL and no cgo.
package ncclnet

import (
	"context"
	"errors"
	"strings"

	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/transport"
)

const name = "ncclnet"

// Options say which plugin to load. The zero value looks for libnccl-net.so
// and does without it if there is none.
type Options struct {
	// Plugin is a path, a file name, or a short name that stands for
	// libnccl-net-NAME.so. Of a comma list, the first that exists is taken.
	// "none" turns the transport off.
	Plugin string `setting:"WEFT_NET_PLUGIN"`

	// Root is searched first: the folder itself, then its lib and lib64.
	Root string `setting:"NCCL_ROOT"`

	// rootDir is searched second, in the same way, with a warning: it holds the
	// deprecated NCCL_ROOT_DIR.
	rootDir string

	given *settings.Given
}

// ReadSettings reads WEFT_NET_PLUGIN (or NCCL_NET_PLUGIN), NCCL_ROOT and
// NCCL_ROOT_DIR, from getenv and then from NCCL's files. A field whose variable is
// empty is left alone. Warnings go to standard error.
func (o *Options) ReadSettings(getenv func(string) string) (err error) {
	if dir, ok := settings.Open(getenv).Get("NCCL_ROOT_DIR").Parsed.(string); ok {
		o.rootDir = dir
	}
	o.given, err = o.given.Fill(o, getenv, nil)
	return err
}

var errNoName = errors.New(`it names no plugin; give a path, a file name, a short name or "none"`)

// entries lists the plugins to look for, in order.
func (o Options) entries() []string {
	if o.Plugin == "" {
		return []string{defaultLibrary}
	}
	if isPath(o.Plugin) && isFile(o.Plugin) {
		return []string{o.Plugin} // commas and all
	}
	var entries []string
	for entry := range strings.SplitSeq(o.Plugin, ",") {
		if entry := strings.TrimSpace(entry); entry != "" {
			entries = append(entries, entry)
		}
	}
	return entries
}

// blame makes err stop start-up if the plugin was asked for by name.
func (o Options) blame(err error) error {
	if o.Plugin == "" {
		return err
	}
	return o.given.Explain(&transport.SettingError{Name: "WEFT_NET_PLUGIN", Value: o.Plugin, Err: err})
}

// New returns the transport "ncclnet". The plugin is loaded when it is opened.
func New(o Options) transport.Transport { return lenientHost{host{o}} }

// lenientHost goes on without a plugin that NCCL_NET_PLUGIN names and that does not
// load or start, as NCCL does.
type lenientHost struct{ host }

func (h lenientHost) Open(ctx context.Context, env transport.Env) (transport.Endpoint, error) {
	e, err := h.host.Open(ctx, env)
	if settings.ForNCCL(err) {
		env.Log.Warn("the plugin that is set for NCCL cannot be used, so weft goes on without it", "cause", err)
		return nil, errors.Unwrap(err)
	}
	return e, err
}

type host struct{ options Options }

func (host) Name() string { return name }

// Confidential leaves the refusal to Open, so that a plugin that was asked for is not
// dropped in silence.
func (host) Confidential() bool { return true }
