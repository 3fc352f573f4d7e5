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

// A place is somewhere that a library may be.
type place struct {
	label string                   // for the list in a miss
	find  func(name string) string // the file, or ""
}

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
	var tried []string
	for _, p := range slices.Concat(
		rootPlaces(o.Root, "NCCL_ROOT"), rootPlaces(o.rootDir, "NCCL_ROOT_DIR"),
		[]place{loaderPlace()}, rootPlaces(defaultRoot, "default"),
	) {
		tried = append(tried, p.label)
		for _, name := range names {
			if file := p.find(name); file != "" {
				return file, ""
			}
		}
	}
	return "", fmt.Sprintf("tried %s in %s", strings.Join(names, " and "), strings.Join(tried, ", "))
}

func rootPlaces(root, source string) []place {
	if root == "" {
		return nil
	}
	var places []place
	for _, sub := range []string{"", "lib", "lib64"} {
		dir := filepath.Join(root, sub)
		places = append(places, place{fmt.Sprintf("%s (%s)", dir, source), func(name string) string {
			// Not Join, which drops "./" and would send the loader searching.
			if file := dir + "/" + name; isFile(file) {
				return file
			}
			return ""
		}})
	}
	return places
}

// loaderPlace follows the dynamic loader's search by hand, because asking the
// loader would load the file before we know whether it is weft's own.
func loaderPlace() place {
	dirs := filepath.SplitList(os.Getenv("LD_LIBRARY_PATH"))
	label := "the dynamic loader's path (" + strings.Join(append(slices.Clone(dirs), loaderCache, "the system's library folders"), ", ") + ")"
	return place{label, func(name string) string {
		files := slices.Concat(inFolders(dirs, name), inLoaderCache(name), inFolders(dl.SearchPath(), name))
		if i := slices.IndexFunc(files, isNativeFile); i >= 0 {
			return files[i]
		}
		return ""
	}}
}

func inFolders(dirs []string, name string) []string {
	files := make([]string, len(dirs))
	for i, dir := range dirs {
		files[i] = filepath.Clean(dir) + "/" + name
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

// isNativeFile passes over libraries for other processors, as the loader does.
// A broken file counts, so that loading it reports what is wrong.
func isNativeFile(path string) bool {
	if !isFile(path) {
		return false
	}
	f, err := elf.Open(path)
	if err != nil {
		return true
	}
	defer f.Close()
	return f.Machine == map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]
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
