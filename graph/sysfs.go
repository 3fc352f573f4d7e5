package graph

import (
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
)

// sysfs reads a tree that holds sys/ and proc/. What is missing or unreadable
// comes back empty. It follows links itself, so that they stay inside a snapshot.
type sysfs struct {
	root     fs.FS
	resolved map[string]string
}

const (
	maxLinkDepth = 16
	maxValueSize = 16 << 10
	nowhere      = "\x00" // where a loop of links leads; no file has this name
)

// resolve returns the path of name with no link in it.
func (s *sysfs) resolve(name string) string { return s.follow(name, maxLinkDepth) }

func (s *sysfs) follow(name string, depth int) string {
	if name == "." {
		return name
	}
	if known, ok := s.resolved[name]; ok {
		return known
	}
	dir := s.follow(path.Dir(name), depth)
	found := path.Join(dir, path.Base(name))
	if target, err := fs.ReadLink(s.root, found); err == nil {
		if depth == 0 {
			return nowhere
		}
		if !path.IsAbs(target) {
			target = path.Join("/", dir, target)
		}
		found = s.follow(path.Join(".", path.Clean(target)), depth-1)
	}
	s.resolved[name] = found
	return found
}

func (s *sysfs) exists(dir, name string) bool {
	_, err := fs.Lstat(s.root, s.resolve(path.Join(dir, name)))
	return err == nil
}

// read returns the start of a file, without the space around it.
func (s *sysfs) read(dir, name string) string {
	name = s.resolve(path.Join(dir, name))
	if info, err := fs.Lstat(s.root, name); err != nil || !info.Mode().IsRegular() {
		return "" // opening a pipe would block
	}
	file, err := s.root.Open(name)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }()
	data, _ := io.ReadAll(human.Decode(io.LimitReader(file, maxValueSize))) // a driver with no answer fails the read
	return strings.Trim(string(data), " \t\r\n\x00")
}

// list returns the names of the folders and links in a folder.
func (s *sysfs) list(dir string) []string {
	dir = s.resolve(dir)
	if info, err := fs.Lstat(s.root, dir); err != nil || !info.IsDir() {
		return nil
	}
	entries, _ := fs.ReadDir(s.root, dir) // take what could be read
	var names []string
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			names = append(names, entry.Name())
		}
	}
	slices.SortFunc(names, compareNames)
	return names
}

// fields reads lines of a key, a separator and a value. The first of a key counts.
func (s *sysfs) fields(dir, name, separator string) map[string]string {
	found := map[string]string{}
	for line := range strings.Lines(s.read(dir, name)) {
		key, value, _ := strings.Cut(line, separator)
		key = strings.TrimSpace(key)
		if found[key] == "" {
			found[key] = strings.TrimSpace(value)
		}
	}
	return found
}

// pciChain returns the folders of the PCI functions on the way to dir, from the
// root down. Other components (VMBus, virtio, a VMD domain) are stepped over.
func pciChain(dir string) []string {
	var chain []string
	for ; dir != "." && dir != "/"; dir = path.Dir(dir) {
		if _, ok := busID(path.Base(dir)); ok {
			chain = append(chain, dir)
		}
	}
	slices.Reverse(chain)
	return chain
}
