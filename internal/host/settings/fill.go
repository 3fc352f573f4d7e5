package settings

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/errs"
)

// Given remembers how the fields of a struct were set, for the errors that come
// later. It never changes, and nil remembers nothing.
type Given struct{ values []Value }

// Fill sets the tagged fields of the struct that dst points to, and returns g with
// those values added. A field tagged `setting:"WEFT_NAME"` gets the value, and one
// tagged `setting:"WEFT_NAME=x"` whether the value is x. An unset setting leaves
// its field alone, and a file sets only a field that is zero.
//
// Warnings go to WEFT_LOG's logger, or else to log, or else to standard error.
func (g *Given) Fill(dst any, getenv func(string) string, log *slog.Logger) (*Given, error) {
	source := Open(getenv)
	warnings := source.Warnings
	var values []Value
	for _, field := range tagged(reflect.ValueOf(dst).Elem()) {
		name, when, conditional := strings.Cut(field.tag, "=")
		v := source.Get(name)
		if v.Err != nil {
			return g, v.Err
		}
		values = append(values, v)
		warnings = append(warnings, v.Warning)
		switch {
		case v.Name == "", v.Parsed == nil && v.Warning != nil, v.File != "" && !field.IsZero():
		case conditional:
			field.SetBool(v.plain() == when)
		case v.Parsed == nil:
			field.SetZero()
		case field.Type() == reflect.TypeOf(v.Parsed):
			field.Set(reflect.ValueOf(v.Parsed))
		default: // a pointer, whose nil is the default
			field.Set(reflect.New(field.Type().Elem()))
			field.Elem().Set(reflect.ValueOf(v.Parsed))
		}
	}
	asked, _ := source.Get("WEFT_LOG").Parsed.(*slog.Logger)
	for _, warning := range warnings {
		if warning != nil {
			cmp.Or(asked, log, Logger(slog.LevelWarn)).Warn("check a setting for NCCL", "cause", warning)
		}
	}
	return &Given{slices.Concat(values, cmp.Or(g, &Given{}).values)}, nil
}

// Quiet is getenv for a Fill whose warnings another one gives.
func Quiet(getenv func(string) string) func(string) string {
	return func(name string) string {
		if name == "WEFT_LOG" {
			return "off"
		}
		return getenv(name)
	}
}

type taggedField struct {
	tag string
	reflect.Value
}

// tagged lists the tagged fields of a struct and of the structs in it.
func tagged(v reflect.Value) (fields []taggedField) {
	for f, field := range v.Fields() {
		if tag := f.Tag.Get("setting"); tag != "" {
			fields = append(fields, taggedField{tag, field})
		} else if f.IsExported() && field.Kind() == reflect.Struct {
			fields = append(fields, tagged(field)...)
		}
	}
	return fields
}

// CheckNumbers holds the tagged integers of a struct, which a program may have set
// itself, to their ranges in the table. Zero is the default.
func CheckNumbers(options any) error {
	for _, field := range tagged(reflect.ValueOf(options).Elem()) {
		if n := reflect.Indirect(field.Value); n.Kind() == reflect.Int && !n.IsZero() {
			t, text := rowOf(field.tag).Type, fmt.Sprint(n)
			if parsed, ok := t.parse(text); !ok || parsed != n.Interface() {
				return &errs.SettingError{Name: field.tag, Value: text, Err: errors.New("want " + t.want)}
			}
		}
	}
	return nil
}

// Normal returns the usual spelling of a word that a program may have set itself. Empty is the default.
func Normal(name, text string) (string, error) {
	if text == "" {
		return "", nil
	}
	v := Value{Name: name, Text: text}.read(rowOf(name))
	word, _ := v.Parsed.(string)
	return word, v.Err
}

// Explain returns the error about a setting that err wraps, quoting the setting as
// it was set: by that name, with that text, in that file. It returns err itself if
// there is none, or if the value at fault did not come from Fill.
func (g *Given) Explain(err error) error {
	if bad, ok := errors.AsType[*errs.SettingError](err); ok && g != nil {
		for _, v := range g.values {
			if v.row.Name == bad.Name && v.plain() == bad.Value && (v.Name != bad.Name || v.Text != bad.Value || v.File != "") {
				return v.Blame(bad.Err)
			}
		}
	}
	return err
}

// ForNCCL reports whether err is about a value that was set under NCCL's name.
func ForNCCL(err error) bool {
	bad, ok := errors.AsType[*errs.SettingError](err)
	return ok && strings.HasPrefix(bad.Name, "NCCL_")
}
