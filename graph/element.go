package graph

import (
	"fmt"
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"
)

// element is a piece of a topology in NCCL's vocabulary. Files and sysfs are
// both read into elements, which are merged, written, and built into a Graph.
// The methods that only read accept a nil element.
type element struct {
	name     string
	attrs    []attribute
	children []*element

	notes    []Note // what detection had to say about it
	detected bool   // it was seen on the machine, not only in a file
}

type attribute struct{ key, value string }

// newElement takes keys and values in turn, and leaves out empty values.
func newElement(name string, pairs ...string) *element {
	e := &element{name: name}
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			e.set(pair[0], pair[1])
		}
	}
	return e
}

func (e *element) lookup(key string) (value string, ok bool) {
	if e == nil {
		return "", false
	}
	for _, a := range e.attrs {
		if a.key == key {
			return a.value, true
		}
	}
	return "", false
}

func (e *element) get(key string) string {
	value, _ := e.lookup(key)
	return value
}

// number reads a whole number, in decimal or after 0x.
func (e *element) number(key string, fallback int) int {
	text := strings.ToLower(e.get(key))
	if digits, ok := strings.CutPrefix(text, "0x"); ok {
		return parseHex(digits, fallback)
	}
	f, err := strconv.ParseFloat(text, 64)
	if err != nil || f != math.Trunc(f) || math.Abs(f) > math.MaxInt32 {
		return fallback
	}
	return int(f)
}

// id reads a PCI identifier, which is hexadecimal with or without 0x, or gives -1.
func (e *element) id(key string) int { return parseHex(e.get(key), -1) }

func parseHex(text string, fallback int) int {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0x"), 16, 31)
	if err != nil {
		return fallback
	}
	return int(n)
}

func (e *element) set(key, value string) {
	for i := range e.attrs {
		if e.attrs[i].key == key {
			e.attrs[i].value = value
			return
		}
	}
	e.attrs = append(e.attrs, attribute{key, value})
}

func (e *element) notef(format string, args ...any) {
	e.notes = append(e.notes, Note{Text: fmt.Sprintf(format, args...)})
}

func (e *element) add(child *element) *element {
	e.children = append(e.children, child)
	return child
}

// named returns the children of one name.
func (e *element) named(name string) []*element {
	if e == nil {
		return nil
	}
	var found []*element
	for _, child := range e.children {
		if child.name == name {
			found = append(found, child)
		}
	}
	return found
}

// child returns the first child of one name, or nil.
func (e *element) child(name string) *element {
	if e != nil {
		for _, child := range e.children {
			if child.name == name {
				return child
			}
		}
	}
	return nil
}

// ensure returns the first child of one name, which it adds if need be.
func (e *element) ensure(name string) *element {
	if child := e.child(name); child != nil {
		return child
	}
	return e.add(newElement(name))
}

// all visits the descendants of one name, in file order.
func (e *element) all(name string) iter.Seq[*element] {
	return func(yield func(*element) bool) { e.walk(name, yield) }
}

func (e *element) walk(name string, yield func(*element) bool) bool {
	for _, child := range e.children {
		if child.name == name && !yield(child) || !child.walk(name, yield) {
			return false
		}
	}
	return true
}

// prune removes the descendants that drop picks, leaves first.
func (e *element) prune(drop func(*element) bool) {
	e.children = slices.DeleteFunc(e.children, func(child *element) bool {
		child.prune(drop)
		return drop(child)
	})
}

// bare copies the element without its children.
func (e *element) bare() *element {
	return &element{name: e.name, attrs: slices.Clone(e.attrs), notes: slices.Clone(e.notes), detected: e.detected}
}

func (e *element) clone() *element {
	c := e.bare()
	for _, child := range e.children {
		c.add(child.clone())
	}
	return c
}
