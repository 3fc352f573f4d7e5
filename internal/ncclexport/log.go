//go:build linux

package ncclexport

import (
	"context"
	"log/slog"
	"strings"
)

// NewLogger returns a logger that hands each record, but for debugging ones, to emit as one line.
func NewLogger(emit func(level slog.Level, line string)) *slog.Logger {
	return slog.New(lineHandler{emit: emit})
}

type lineHandler struct {
	emit  func(slog.Level, string)
	attrs string
	group string
}

func (lineHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }

func (h lineHandler) Handle(_ context.Context, r slog.Record) error {
	r.Attrs(func(a slog.Attr) bool {
		h.attrs += " " + h.group + a.String()
		return true
	})
	h.emit(r.Level, strings.ReplaceAll(r.Message+h.attrs, "\n", "; "))
	return nil
}

func (h lineHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	for _, a := range attrs {
		h.attrs += " " + h.group + a.String()
	}
	return h
}

func (h lineHandler) WithGroup(name string) slog.Handler {
	h.group += name + "."
	return h
}
