// Package topoview shows a topology graph as text, JSON, DOT and SVG.
package topoview

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/transport"
)

// Load reads the machine that a command was pointed at: a topology file or a
// snapshot, alone and as written, or else this machine and its topology file.
func Load(xml, root string, getenv func(string) string) (*graph.Graph, error) {
	switch {
	case xml != "" && root != "":
		return nil, errors.New("give --xml or --root, not both")
	case xml != "":
		return graph.ReadFile(xml)
	case root != "":
		snapshot, err := Snapshot(root)
		if err != nil {
			return nil, err
		}
		return graph.Detect(snapshot), nil
	}
	detected := graph.Detect(os.DirFS("/"))
	setting := "WEFT_TOPO_FILE"
	if getenv(setting) == "" {
		setting = "NCCL_TOPO_FILE"
	}
	if getenv(setting) == "" {
		return detected, nil
	}
	file, err := graph.ReadFile(getenv(setting))
	if err != nil {
		return nil, &transport.SettingError{Name: setting, Value: getenv(setting), Err: err}
	}
	return file.Merge(detected).Trim(), nil
}

// Snapshot opens the folder of --root. An empty one is a machine with no sysfs,
// but one that is missing, or is itself the sys folder, is a slip.
func Snapshot(root string) (fs.FS, error) {
	has := func(name string) bool {
		_, err := os.Stat(filepath.Join(root, name))
		return err == nil
	}
	info, err := os.Stat(root)
	switch {
	case err != nil:
		return nil, fmt.Errorf("--root: %w", err)
	case !info.IsDir():
		return nil, fmt.Errorf("--root %s is a file; give a folder that holds sys/ and proc/ (unpack an archive first)", root)
	case !has("sys") && (has("class") || has("devices")):
		return nil, fmt.Errorf("--root %s looks like sys/ itself; give the folder above it", root)
	}
	return plainFiles{os.DirFS(root).(fs.ReadLinkFS)}, nil
}

// plainFiles opens no pipe or device, on which a reader could wait for ever.
type plainFiles struct{ fs.ReadLinkFS }

func (p plainFiles) Open(name string) (fs.File, error) {
	if info, err := fs.Stat(p.ReadLinkFS, name); err == nil && !info.IsDir() && !info.Mode().IsRegular() {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrInvalid}
	}
	return p.ReadLinkFS.Open(name)
}

// Label names a node for people, such as "GPU 3" or "mlx5_0".
func Label(n graph.Node) string {
	switch n.Kind {
	case graph.CPU:
		return fmt.Sprint("NUMA ", n.Index)
	case graph.GPU:
		return fmt.Sprint("GPU ", n.Index)
	case graph.NVSwitch:
		return "NVSwitch"
	case graph.NIC:
		return "NIC " + Printable(n.BusID)
	case graph.Net:
		return Printable(cmp.Or(n.ID[len("net:"):], fmt.Sprint("port ", n.Index)))
	default:
		return "PCI " + Printable(n.BusID)
	}
}
