package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	ignored     = regexp.MustCompile(`//.*|(?s:/\*.*?\*/|#ifdef __cplusplus.*?#endif)`)
	declaration = regexp.MustCompile(`#.*|[^\s;{][^;{]*(\{[^}]*\}[^;]*)?;`)
	enumeration = regexp.MustCompile(`^((?:typedef )?enum) \{ (.*) \} (.*)`)
	token       = regexp.MustCompile(`-?\w+|\S`)
)

// compareHeaders wants every declaration of the old weft.h in the new one, token
// for token. Only an enumeration may grow: a longer struct breaks old binaries.
func compareHeaders(oldRoot, newRoot string) error {
	before, oldErr := declarations(oldRoot)
	after, newErr := declarations(newRoot)
	if err := errors.Join(oldErr, newErr); err != nil {
		return err
	}
	var breaks []error
	for _, d := range before {
		if !slices.Contains(after, d) {
			breaks = append(breaks, fmt.Errorf("weft.h: removed or changed: %s", d))
		}
	}
	return errors.Join(breaks...)
}

// declarations lists weft.h's macros, types, functions and enumerators.
func declarations(root string) ([]string, error) {
	text, err := os.ReadFile(filepath.Join(root, "cmd", "libweft", "weft.h"))
	if err != nil {
		return nil, err
	}
	var all []string
	for _, d := range declaration.FindAllString(ignored.ReplaceAllString(string(text), ""), -1) {
		d = strings.Join(token.FindAllString(d, -1), " ")
		enum := enumeration.FindStringSubmatch(d)
		if enum == nil {
			all = append(all, d)
			continue
		}
		base, offset := "0", 0
		for member := range strings.SplitSeq(strings.TrimSuffix(enum[2], " ,"), " , ") {
			name, value, explicit := strings.Cut(member, " = ")
			if explicit {
				base, offset = value, 0
			}
			all = append(all, fmt.Sprintf("%s { %s = %s + %d } %s", enum[1], name, base, offset, enum[3]))
			offset++
		}
	}
	return all, nil
}
