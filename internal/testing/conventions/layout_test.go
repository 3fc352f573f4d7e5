// Package conventions checks the rules of the source tree that no linter has.
package conventions

import (
	"io/fs"
	"os"
	"path/filepath"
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
