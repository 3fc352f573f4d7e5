// Package conventions checks the rules of the source tree that no linter has.
package conventions

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const root = "../../.."

// goFiles returns the repository's Go files, of every module and platform.
func goFiles(t *testing.T) (paths []string) {
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != root && strings.HasPrefix(entry.Name(), ".") {
			return filepath.SkipDir
		}
		if strings.HasSuffix(path, ".go") {
			paths = append(paths, path)
		}
		return err
	})
	if err != nil || len(paths) == 0 {
		t.Fatalf("found %d Go files: %v", len(paths), err)
	}
	return paths
}

func TestInternalHasFewEntries(t *testing.T) {
	const limit = 12
	if entries, err := os.ReadDir(root + "/internal"); err != nil || len(entries) > limit {
		t.Errorf("internal has %d entries (%v); keep to %d by putting new packages under their layer", len(entries), err, limit)
	}
}

func TestArchitecturePageNamesEveryPackage(t *testing.T) {
	page, err := os.ReadFile(root + "/docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	named := map[string]bool{}
	for row := range strings.Lines(string(page)) {
		if cells := strings.Split(row, "|"); len(cells) > 3 {
			for _, name := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cells[len(cells)-3], -1) {
				named[strings.TrimPrefix(name[1], "internal/")] = true
			}
		}
	}
	delete(named, "weft")
	delete(named, "python/")

	found := map[string]bool{}
	for _, path := range goFiles(t) {
		dir, _ := filepath.Rel(root, filepath.Dir(path))
		name := strings.TrimPrefix(dir, "internal/")
		program := strings.HasPrefix(dir, "examples") && !named[name] // examples/README.md lists these
		if dir != "." && !program && !strings.Contains(dir, "testdata") {
			found[name] = true
		}
	}
	for name := range found {
		if !named[name] {
			t.Errorf("add package %s to docs/architecture.md", name)
		}
	}
	for name := range named {
		if !found[name] {
			t.Errorf("docs/architecture.md names %s, which is not a package", name)
		}
	}
}
