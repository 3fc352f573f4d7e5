// Package ncclnet carries weft's traffic over an NCCL network plugin, for
// fabrics whose vendor ships nothing else. It loads plugins of version 8 to 12
// and needs no GPU, no NCCL and no cgo.
package ncclnet

import (
	"cmp"
	"errors"
	"strings"

	"github.com/weftccl/weft/transport"
)

const (
	name = "ncclnet"

	pluginVariable = "WEFT_NET_PLUGIN"
)

// Options say which plugin to load. The zero value looks for libnccl-net.so
// and does without it if there is none.
type Options struct {
	// Plugin is a path, a file name, or a short name that stands for
	// libnccl-net-NAME.so. Of a comma list, the first that exists is taken.
	// "none" turns the transport off.
	Plugin string

	// Root is searched first: the folder itself, then its lib and lib64.
	Root string

	// rootDir is searched second, in the same way, with a warning: it holds the
	// deprecated NCCL_ROOT_DIR.
	rootDir string
}

// ReadSettings reads WEFT_NET_PLUGIN (or NCCL_NET_PLUGIN), NCCL_ROOT and
// NCCL_ROOT_DIR. A field whose variable is empty is left alone.
func (o *Options) ReadSettings(getenv func(string) string) error {
	variable := pluginVariable
	if getenv(variable) == "" {
		variable = "NCCL_NET_PLUGIN"
	}
	o.Plugin = cmp.Or(getenv(variable), o.Plugin)
	o.Root, o.rootDir = cmp.Or(getenv("NCCL_ROOT"), o.Root), cmp.Or(getenv("NCCL_ROOT_DIR"), o.rootDir)
	if getenv(variable) != "" && len(o.entries()) == 0 {
		return &transport.SettingError{Name: variable, Value: o.Plugin, Err: errNoName}
	}
	return nil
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
		if entry = strings.TrimSpace(entry); entry != "" {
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
	return &transport.SettingError{Name: pluginVariable, Value: o.Plugin, Err: err}
}

// New returns the transport "ncclnet". The plugin is loaded when it is opened.
func New(o Options) transport.Transport { return host{o} }

type host struct{ options Options }

func (host) Name() string { return name }
