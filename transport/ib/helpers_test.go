package ib

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/fstest"
)

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func mentions(tb testing.TB, got any, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(got), part) {
			tb.Errorf("%q does not mention %q", fmt.Sprint(got), part)
		}
	}
}

func file(text string) *fstest.MapFile { return &fstest.MapFile{Data: []byte(text + "\n")} }

// portTree is the sysfs of an adapter with one active port and its GID table. A
// slot with no version has no type file, as when reading that gives EINVAL.
func portTree(adapter, layer, rate string, gids map[int]string) fstest.MapFS {
	dir := "sys/class/infiniband/" + adapter + "/ports/1/"
	tree := fstest.MapFS{dir + "state": file("4: ACTIVE"), dir + "link_layer": file(layer), dir + "rate": file(rate)}
	for index := range 256 {
		entry, listed := gids[index]
		if !listed && index >= 16 {
			continue // a long MapFS is slow
		}
		text, version, _ := strings.Cut(cmp.Or(entry, "::"), " ")
		addr := netip.MustParseAddr(text)
		tree[fmt.Sprint(dir, "gids/", index)] = file(netip.AddrFrom16(addr.As16()).StringExpanded())
		if kind, ok := map[string]string{"v1": "IB/RoCE v1", "v2": "RoCE v2"}[version]; ok {
			tree[fmt.Sprint(dir, "gid_attrs/types/", index)] = file(kind)
		}
	}
	return tree
}
