package weftcmd

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/host/settings"
)

// loadMachine reads the settings and a machine, and logs the machine's warnings as a job would.
func loadMachine(xml, root string) (*graph.Graph, weft.Config, error) {
	cfg := weft.Config{}
	if err := cfg.ReadSettings(os.Getenv); err != nil {
		return nil, cfg, err
	}
	g, err := readMachine(xml, root)
	if err == nil {
		g.Log(cmp.Or(cfg.Log, settings.Logger(slog.LevelWarn)))
	}
	return g, cfg, err
}

// readMachine reads what a command was pointed at: a topology file or a
// snapshot, alone and as written, or else this machine and its topology file.
func readMachine(xml, root string) (*graph.Graph, error) {
	switch {
	case xml != "" && root != "":
		return nil, errors.New("give --xml or --root, not both")
	case xml != "":
		return graph.ReadFile(xml)
	case root != "":
		snapshot, err := openSnapshot(root)
		if err != nil {
			return nil, err
		}
		return graph.Detect(snapshot), nil
	}
	detected := graph.Detect(os.DirFS("/"))
	setting := settings.Open(os.Getenv).Get("WEFT_TOPO_FILE")
	name, ok := setting.Parsed.(string)
	if !ok {
		return detected, nil
	}
	file, err := graph.ReadFile(name)
	if err != nil {
		return nil, setting.Blame(err)
	}
	return file.Merge(detected).Trim(), nil
}

// openSnapshot opens the folder of --root. An empty one is a machine with no sysfs,
// but one that is missing, or is itself the sys folder, is a slip.
func openSnapshot(root string) (fs.FS, error) {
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
