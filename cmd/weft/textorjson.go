package main

import (
	"encoding/json"
	"errors"
	"io"
	"strings"
)

// textOrJSON is the value of a --format flag.
type textOrJSON string

func (f *textOrJSON) String() string { return string(*f) }

func (*textOrJSON) Type() string { return "format" }

func (f *textOrJSON) Set(value string) error {
	if value = strings.ToLower(value); value != "text" && value != "json" {
		return errors.New("choose text or json")
	}
	*f = textOrJSON(value)
	return nil
}

func (f *textOrJSON) write(w io.Writer, value any, asText func(io.Writer) error) error {
	if *f == "text" {
		return asText(w)
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}
