package graph

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// element is a piece of a topology in NCCL's vocabulary. Files and sysfs are
// both read into elements, which are merged, written, and built into a Graph.
// get, number, id and child accept a nil element.
type element struct {
	name     string
	attrs    []attribute
	children []*element

	notes    []Note // from detection or parsing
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

// get returns an attribute, or "" if it is absent.
func (e *element) get(key string) string {
	if e != nil {
		for _, a := range e.attrs {
			if a.key == key {
				return a.value
			}
		}
	}
	return ""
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

func (e *element) infof(format string, args ...any) {
	e.notes = append(e.notes, Note{Text: fmt.Sprintf(format, args...)})
}

func (e *element) add(child *element) *element {
	e.children = append(e.children, child)
	return child
}

// named returns the children of one name.
func (e *element) named(name string) []*element {
	return slices.DeleteFunc(slices.Clone(e.children), func(child *element) bool { return child.name != name })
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

// all returns the descendants of one name, in file order.
func (e *element) all(name string) (found []*element) {
	for _, child := range e.children {
		if child.name == name {
			found = append(found, child)
		}
		found = append(found, child.all(name)...)
	}
	return found
}

// pciByBusID indexes the PCI elements. Of two with one bus id, the first counts.
func (e *element) pciByBusID() map[string]*element {
	index := map[string]*element{}
	for _, pci := range slices.Backward(e.all("pci")) {
		index[pci.get("busid")] = pci
	}
	return index
}

// prune removes the descendants that drop picks, leaves first.
func (e *element) prune(drop func(*element) bool) {
	e.children = slices.DeleteFunc(e.children, func(child *element) bool {
		child.prune(drop)
		return drop(child)
	})
}

// shallowCopy copies the element without its children.
func (e *element) shallowCopy() *element {
	return &element{name: e.name, attrs: slices.Clone(e.attrs), notes: slices.Clone(e.notes), detected: e.detected}
}

func (e *element) clone() *element {
	c := e.shallowCopy()
	for _, child := range e.children {
		c.add(child.clone())
	}
	return c
}

// size counts the element and its descendants.
func (e *element) size() int {
	n := 1
	for _, child := range e.children {
		n += child.size()
	}
	return n
}
