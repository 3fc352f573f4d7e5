package settings

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
)

// NCCL's files. They are variables so that tests can have their own.
var (
	systemFile      = "/etc/nccl.conf"
	defaultTopology = "/var/run/nvidia-topologyd/virtualTopology.xml"
)

const maxFileBytes = 1 << 20

// Source is the environment with NCCL's files behind it.
type Source struct {
	getenv func(string) string

	// Files has the variables that the files set, by name.
	Files map[string]Value
	// Warnings tell of files and lines that could not be read.
	Warnings []error
}

// Open reads NCCL's files in NCCL's order. The first line to set a name wins.
func Open(getenv func(string) string) *Source {
	s := &Source{getenv: getenv, Files: map[string]Value{}}
	if s.Get("WEFT_NCCL_FILES").Parsed == false {
		return s
	}
	if name, ok := s.Get("NCCL_CONF_FILE").Parsed.(string); ok {
		s.readFile(name, true)
	} else if home := getenv("HOME"); home != "" {
		s.readFile(home+"/.nccl.conf", false)
	}
	s.readFile(systemFile, false)
	if _, err := os.Stat(defaultTopology); err == nil && s.Files["NCCL_TOPO_FILE"].Name == "" {
		s.Files["NCCL_TOPO_FILE"] = Value{Name: "NCCL_TOPO_FILE", Text: defaultTopology, File: "NCCL's defaults"}
	}
	return s
}

var (
	lineEnd    = regexp.MustCompile(`\r\n?|\n`)
	assignment = regexp.MustCompile(`^\s*(?:export\s+)?(\w+)\s*=(.*)`)
	comment    = regexp.MustCompile(`(^|\s)#.*`)
)

func (s *Source) readFile(name string, named bool) {
	data, decoded, err := readText(name)
	if err != nil && (named || !errors.Is(err, fs.ErrNotExist)) {
		s.Warnings = append(s.Warnings, fmt.Errorf("NCCL's settings file is not read: %w", err))
	}
	// NCCL sees a name only between a line feed and "=", in the file's own bytes.
	seen := map[string]bool{}
	for line := range strings.Lines(data) {
		name, _, _ := strings.Cut(line, "=")
		seen[name] = true
	}
	var malformed error
	for i, line := range lineEnd.Split(decoded, -1) {
		at := fmt.Sprint(name, ":", i+1)
		match := assignment.FindStringSubmatch(line)
		if match == nil {
			if malformed == nil && Clean(comment.ReplaceAllString(line, "")) != "" {
				malformed = fmt.Errorf("%s is not of the form NAME=value, and is ignored", at)
				s.Warnings = append(s.Warnings, malformed)
			}
			continue
		}
		v := Value{Name: match[1], Text: match[2], File: at}
		v.hidden = !strings.HasPrefix(line, v.Name+"=") || !seen[v.Name]
		if old, ok := s.Files[v.Name]; !ok || old.hidden && !v.hidden { // what NCCL sees comes first
			s.Files[v.Name] = v
		}
	}
}

// readText returns a file's bytes, and its text.
func readText(name string) (data, text string, err error) {
	info, err := os.Stat(name)
	switch {
	case err != nil || name == os.DevNull:
		return "", "", err
	case !info.Mode().IsRegular() || info.Size() > maxFileBytes:
		return "", "", fmt.Errorf("%s is not a plain file of at most 1 MiB", name)
	}
	raw, err := os.ReadFile(name)
	decoded, _ := io.ReadAll(human.Decode(bytes.NewReader(raw))) // memory cannot fail to read
	return string(raw), string(decoded), err
}

// Get returns the value of a setting of the table. Its Name is empty if it is unset.
func (s *Source) Get(name string) Value {
	row := rowOf(name)
	var fromFile Value
	for _, name := range row.Names() {
		if v := (Value{Name: name, Text: s.getenv(name)}); v.clean() != "" {
			return v.read(row)
		}
		// As in NCCL, a variable that is set to nothing keeps out the files' value.
		own, set := os.LookupEnv(name)
		if v := s.Files[name]; fromFile.Name == "" && v.clean() != "" && (!set || own != "") {
			fromFile = v
		}
	}
	if fromFile.Name == "" {
		return Value{}
	}
	return fromFile.read(row)
}
