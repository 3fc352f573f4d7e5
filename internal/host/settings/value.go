package settings

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/errs"
)

// Value is a setting as it was set, and what weft makes of it.
type Value struct {
	Name, Text string
	File       string // with the line; empty for the environment

	Parsed  any   // nil for the default
	Err     error // the value is refused
	Warning error // under NCCL's name: it is ignored, mended, or not what NCCL would read

	row    Setting
	hidden bool // NCCL passes over its line
}

// rowOf panics on a name that is not in the table, which only weft's own code can give.
func rowOf(name string) Setting {
	return Table[slices.IndexFunc(Table, func(s Setting) bool { return s.Name == name })]
}

// String says what was set and where. It keeps a secret.
func (v Value) String() string {
	set := fmt.Sprintf("%s=%q", v.Name, v.Text)
	if v.row.Type.secret {
		set = v.Name + " is set"
	}
	if v.File == "" {
		return set + " (from the environment)"
	}
	return set + " (from " + v.File + ")"
}

func (v Value) clean() string {
	if v.File != "" {
		return Clean(comment.ReplaceAllString(v.Text, ""))
	}
	return Clean(v.Text)
}

// read parses the value. Under weft's name it is strict. Under NCCL's, it takes
// what it can read as it was meant, makes of the rest what NCCL does, and warns
// unless both read the same.
func (v Value) read(row Setting) Value {
	v.row = row
	t, text := row.Type, v.clean()
	parsed, ok := t.parse(text)
	if ok {
		v.Parsed = parsed
	}
	if v.Name == row.Name {
		if !ok {
			v.Err = v.Blame(errors.New("want " + t.want))
		}
		return v
	}
	theirs, _ := t.parse(v.Text)
	if t.nccl != nil {
		theirs = t.nccl(v.Text)
	}
	var problem error
	if v.Parsed != nil && t.vet != nil {
		problem = t.vet(text)
	}
	switch {
	case problem != nil:
		v.Parsed = nil
		problem = fmt.Errorf("%w; it is ignored", problem)
	case !ok && (t.nccl == nil || t.nccl(text) == nil):
		problem = fmt.Errorf("want %s; it is ignored", t.want)
	case !ok:
		v.Parsed = t.nccl(text)
		problem = fmt.Errorf("want %s; following NCCL, it is taken as %v", t.want, v.Parsed)
	case v.hidden:
		problem = errors.New("weft follows this line, but NCCL does not: start it with NAME=, in plain text with no byte order mark")
	case theirs != v.Parsed:
		problem = errors.New("weft takes it as meant, but NCCL reads it otherwise: write it bare, a word in NCCL's letter case, and a switch as 1 or 0")
	}
	v.Warning = v.Blame(problem)
	return v
}

// fromFile is a cause that already names the file of its setting.
type fromFile struct{ error }

func (e fromFile) Unwrap() error { return e.error }

// Blame makes a cause quote the setting as it was set. Nil stays nil.
func (v Value) Blame(cause error) error {
	if cause == nil {
		return nil
	}
	if _, done := errors.AsType[fromFile](cause); v.File != "" && !done {
		cause = fromFile{fmt.Errorf("%w (from %s)", cause, v.File)}
	}
	return &errs.SettingError{Name: v.Name, Value: v.Text, Err: cause}
}

// plain is the value as the packages that use it quote it.
func (v Value) plain() string {
	if names, ok := v.Parsed.([]string); ok {
		return strings.Join(names, ",")
	}
	return fmt.Sprint(v.Parsed)
}
