package ncclnet

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/host/dl"
	"github.com/weftccl/weft/internal/host/inspect"
)

const (
	defaultLibrary = "libnccl-net.so"

	// ownLibrary is weft's export. It holds a Go runtime, so it is recognised
	// without being loaded: by its name, or by the symbol ownMarker.
	ownLibrary = "libnccl-net-weft.so"
	ownMarker  = "weftNetPlugin"
)

// Variables, so that tests can lay out a machine of their own.
var (
	defaultRoot = "/usr/local/cuda"
	loaderCache = "/etc/ld.so.cache"
)

// These two are reasons to use another transport, and never a wrong setting.
var (
	errOwnLibrary = errors.New("the plugin is weft's own library, so weft uses its built-in transports")
	errTurnedOff  = errors.New(`the plugin setting is "none"`)
)

var _ inspect.PluginFinder = host{}

func (h host) FindPlugin(log *slog.Logger) (file string, err error) {
	o := h.options
	if o.rootDir != "" {
		log.Warn("NCCL_ROOT_DIR is deprecated in favour of NCCL_ROOT", "NCCL_ROOT_DIR", o.rootDir)
	}
	file, err = o.search()
	if err != nil && !errors.Is(err, errOwnLibrary) && !errors.Is(err, errTurnedOff) {
		err = o.blame(err)
	}
	return file, err
}

func (o Options) search() (string, error) {
	if strings.EqualFold(o.Plugin, "none") {
		return "", errTurnedOff
	}
	var misses []string
	for _, entry := range o.entries() {
		file, miss := o.findEntry(entry)
		switch {
		case file == "" && (entry == "weft" || entry == ownLibrary):
			return "", errOwnLibrary // NCCL may find it in places of its own
		case file == "":
			misses = append(misses, miss)
		case isOwnLibrary(file):
			return "", errOwnLibrary
		default:
			return file, nil
		}
	}
	if misses == nil {
		return "", errNoName
	}
	return "", fmt.Errorf("found no plugin: %s; give its path, or set NCCL_ROOT to its folder", strings.Join(misses, "; "))
}

// findEntry returns the file that entry stands for, or else what was tried.
func (o Options) findEntry(entry string) (file, miss string) {
	if isPath(entry) {
		if isFile(entry) {
			return entry, ""
		}
		return "", "there is no file " + entry
	}
	names := []string{entry}
	if !strings.HasSuffix(entry, ".so") && !strings.Contains(entry, ".so.") {
		names = []string{"libnccl-net-" + entry + ".so", entry}
	}
	before := slices.Concat(rootFolders(o.Root), rootFolders(o.rootDir))
	userPath := filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))
	last := rootFolders(defaultRoot)

	files := inFolders(before, names...)
	// This follows the dynamic loader's search by hand, because asking the loader
	// would load the file before we know whether it is weft's own.
	for _, name := range names {
		loaders := slices.Concat(inFolders(userPath, name), inLoaderCache(name), inFolders(dl.SearchPath(), name))
		files = append(files, slices.DeleteFunc(loaders, isForeign)...)
	}
	files = append(files, inFolders(last, names...)...)
	if i := slices.IndexFunc(files, isFile); i >= 0 {
		return files[i], ""
	}
	tried := slices.Concat(before, userPath, []string{loaderCache, "the system's library folders"}, last)
	return "", fmt.Sprintf("tried %s in %s", strings.Join(names, " and "), strings.Join(tried, ", "))
}

func rootFolders(root string) []string {
	if root == "" {
		return nil
	}
	return []string{filepath.Clean(root), filepath.Join(root, "lib"), filepath.Join(root, "lib64")}
}

func inFolders(dirs []string, names ...string) (files []string) {
	for _, dir := range dirs {
		for _, name := range names {
			// Not Join, which drops "./" and would send the loader searching.
			files = append(files, filepath.Clean(dir)+"/"+name)
		}
	}
	return files
}

// inLoaderCache relies on what every format of the cache has in common: paths
// are stored whole, each ended by a zero byte.
func inLoaderCache(name string) []string {
	cache, err := os.ReadFile(loaderCache)
	if err != nil {
		return nil
	}
	var files []string
	suffix := []byte("/" + name)
	for text := range bytes.SplitSeq(cache, []byte{0}) {
		if bytes.HasSuffix(text, suffix) {
			files = append(files, string(text[bytes.IndexByte(text, '/'):]))
		}
	}
	return files
}

func isPath(entry string) bool { return strings.Contains(entry, "/") }

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// isForeign finds a library for another processor, which the loader passes over.
// A broken file is none, so that loading it reports what is wrong.
func isForeign(path string) bool {
	if !isFile(path) {
		return false // opening a pipe would block
	}
	f, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	return f.Machine != map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]
}

func isOwnLibrary(path string) bool {
	f, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	symbols, _ := f.DynamicSymbols()
	return slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == ownMarker })
}
