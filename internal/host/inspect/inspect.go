// Package inspect names what weft's own commands may ask of a built-in back end
// without opening it. Declared here, the methods stay out of the public API.
package inspect

import (
	"io/fs"
	"log/slog"

	"github.com/weftccl/weft/transport"
)

// Surveyor is the transport that ib.New returns.
type Surveyor interface {
	// Survey judges the RDMA ports of the machine whose sys/ is in root, and
	// loads no library. It lists every port, used or not, in the order of
	// [transport.Endpoint.Devices]. The error, if any, says why none can be
	// used; the list is valid even then.
	Survey(root fs.FS, log *slog.Logger) ([]transport.Device, error)
}

// PluginFinder is the transport that ncclnet.New returns.
type PluginFinder interface {
	// FindPlugin returns the file that Open would load. The error lists every
	// name and place tried. It is a *transport.SettingError if a plugin that was
	// asked for is missing.
	FindPlugin(log *slog.Logger) (file string, err error)
}
