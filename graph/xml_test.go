package graph_test

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/weftccl/weft/graph"
)

func TestPCILinkSizes(t *testing.T) {
	for attributes, want := range map[string]string{
		`link_speed="2.5 GT/s" link_width="1"`:       "0.1875",
		`link_speed="5 GT/s" link_width="8"`:         "3",
		`link_speed="8.0 GT/s PCIe" link_width="16"`: "12",
		`link_speed="16.0 GT/s" link_width="x16"`:    "24",
		`link_speed="32 GT/s PCIe/s" link_width="8"`: "24",
		`link_speed="64gt/s" link_width=" 16 "`:      "96",
		`link_speed="2,5 GT/s" link_width="16"`:      "3",
		`link_speed="Unknown" link_width="8"`:        "6 assumed",
		`link_speed="160 GT/s" link_width="16"`:      "12 assumed",
		`link_speed="32 GT/s" link_width="0"`:        "48 assumed",
		`link_speed="32 GT/s" link_width="255"`:      "48 assumed",
		`link_speed="" link_width="-4"`:              "12 assumed",
		``:                                           "12 assumed",
	} {
		wantLinks(t, oneCPU(t, `<pci busid="0000:01:00.0" class="0x030200" %s/>`, attributes), "cpu:0 pci gpu:0000:01:00.0 "+want)
	}
}

func TestKinds(t *testing.T) {
	for element, want := range map[string]graph.Kind{
		`class="0x030000" vendor="0x10de">`: graph.GPU,
		`class="30200">`:                    graph.GPU,
		`class="0x120000"><gpu/>`:           graph.GPU,
		`class="0x030000" vendor="0x1a03">`: graph.PCI,
		`class="0x020700">`:                 graph.NIC,
		`class="0x0c0600">`:                 graph.NIC,
		`class="0x060000"><nic/>`:           graph.NIC,
		`class="0x068000" vendor="0x10de">`: graph.NVSwitch,
		`class="0x068000" vendor="0x8086">`: graph.PCI,
		`class="0xff0000">`:                 graph.PCI,
		`><future><gpu/>some text</future>`: graph.PCI,
	} {
		if got := oneCPU(t, `<pci busid="0000:01:00.0" %s</pci>`, element).Nodes[1].Kind; got != want {
			t.Errorf("%s is %s, want %s", element, got, want)
		}
	}
}

func TestPorts(t *testing.T) {
	g := parse(t, `<system><cpu numaid="0">
		<pci busid="0000:01:00.0" link_speed="16 GT/s" link_width="16"><nic>
			<net name="mlx4_0" dev="0" port="1" speed="200000000"/><net name="mlx4_0" dev="0" port="2" speed="65535"/></nic></pci>
		<nic><net name="eth0" speed="-1"/><net name="veth12" speed="10000"/></nic></cpu>
		<cpu numaid="1"><nic><net name="eth0" speed="-1"/></nic></cpu></system>`)
	wantLinks(t, g,
		"cpu:0 pci nic:0000:01:00.0 24",
		"nic:0000:01:00.0 net net:mlx4_0 25000",
		"nic:0000:01:00.0 net net:mlx4_0#2 1.25 assumed",
		"cpu:0 net net:eth0 1.25 assumed",
		"cpu:0 net net:veth12 1.25 standby",
		"cpu:0 sys cpu:1 16 assumed")
	wantNote(t, g, "net:mlx4_0", "implausible", true)
	if !g.Nodes[node(t, g, "net:mlx4_0")].RDMA || g.Nodes[node(t, g, "net:eth0")].RDMA {
		t.Error("want mlx4_0 to be RDMA and eth0 not")
	}
}

func TestCPULinks(t *testing.T) {
	const intel = `arch="x86_64" vendor="GenuineIntel" familyid="6" modelid=`
	for attributes, want := range map[string]string{
		intel + `"79"`: "6", intel + `"85"`: "10", intel + `"143"`: "22", intel + `"207"`: "40",
		`vendor="AuthenticAMD"`: "16", `arch="ppc64"`: "32", `arch="arm64"`: "6",
		`vendor="  Shanghai  " familyid="7" modelid="91"`: "9", ``: "16 assumed",
	} {
		wantLinks(t, parse(t, fmt.Sprintf(`<system><cpu numaid="-1" %[1]s/><cpu numaid="7" %[1]s/></system>`, attributes)), "cpu:-1 sys cpu:7 "+want)
	}
}

func TestGPULinks(t *testing.T) {
	for _, c := range []struct{ first, second, want string }{
		{`sm="80"><nvlink target="00000000:0B:00.0" count="4" tclass="0x030200"/>`, `sm="80"><nvlink target="0a:00.0" count="4"/>`, "nvlink gpu:0000:0b:00.0 80"},
		{`sm="86"><nvlink target="0000:0b:00.0" count="4"/>`, `sm="86"><nvlink target="0000:0a:00.0" count="2"/>`, "nvlink gpu:0000:0b:00.0 24"},
		{`sm="100"><nvlink target="fffffff:ff:ff.0" count="9" tclass="0x068000"/><nvlink count="9" tclass="0x068000"/>`, `>`, "nvlink nvswitch 721.8"},
		{`sm="70"><nvlink count="3" tclass="0x068001"/>`, `>`, "nvlink cpu:0 60"},
		{`sm="90"><c2c bw="44712" count="10"/>`, `>`, "c2c cpu:0 447.12"},
		{`sm="104" gcn="910"><xgmi target="0000:0b:00.0" count="4"/>`, `>`, "xgmi gpu:0000:0b:00.0 144"},
		{`gcn="gfx942:sramecc+"><xgmi target="0000:0b:00.0" count="1" tclass="0x120000"/>`, `>`, "xgmi gpu:0000:0b:00.0 48"},
		{`><nvlink target="0000:0b:00.0"/>`, `>`, "nvlink gpu:0000:0b:00.0 20 assumed"},
		{`sm="80"><nvlink target="0000:0a:00.0" count="12" tclass="0x030200"/>`, `>`, ""},
		{`sm="80"><nvlink target="0000:0c:00.0" count="12" tclass="0x030200"/>`, `>`, ""},
	} {
		want := []string{"cpu:0 pci gpu:0000:0a:00.0 12 assumed", "cpu:0 pci gpu:0000:0b:00.0 12 assumed"}
		if c.want != "" {
			want = append(want, "gpu:0000:0a:00.0 "+c.want)
		}
		wantLinks(t, oneCPU(t, `<pci busid="0000:0a:00.0"><gpu %s</gpu></pci><pci busid="0000:0b:00.0"><gpu %s</gpu></pci>`, c.first, c.second), want...)
	}
}

func TestPathClasses(t *testing.T) {
	const bcm = `vendor="0x1000" device="0xc030" subsystem_vendor="0x1000" subsystem_device=`
	g := parse(t, `<system><cpu numaid="0" vendor="AuthenticAMD">
		<pci busid="top" link_speed="8" link_width="8">
			<pci busid="a"><gpu sm="80"><nvlink target="b" count="2"/></gpu></pci>
			<pci busid="near" class="0x02"/>
			<pci busid="lower" link_speed="8" link_width="4"><pci busid="deep" class="0x02"/></pci></pci>
		<pci busid="b"><gpu sm="80"><nvlink target="c" count="1"/></gpu></pci>
		<pci busid="c"><gpu sm="80"><nvlink target="d" count="1"/></gpu></pci>
		<pci busid="local" class="0x02"/></cpu>
		<cpu numaid="1" vendor="AuthenticAMD"><pci busid="d"><gpu><c2c bw="40000" count="10"/></gpu></pci>
		<pci busid="far" class="0x02" link_speed="32" link_width="16"/>
		<pci busid="chip" `+bcm+`"0x0001"><pci busid="e" class="0x03"/><pcilink target="other"/>
			<pci busid="half" `+bcm+`"0x1001" link_speed="2.5" link_width="1"><pci busid="inner" class="0x02"/></pci></pci>
		<pci busid="other"><pci busid="side" class="0x02"/></pci></cpu></system>`)
	for ends, want := range map[[2]string]string{
		{"gpu:a", "gpu:b"}: "NVL 40", {"gpu:a", "gpu:c"}: "NVB 20", {"gpu:a", "gpu:d"}: "SYS 6",
		{"gpu:a", "nic:near"}: "PIX 12", {"gpu:a", "nic:deep"}: "PXB 3", {"gpu:a", "nic:local"}: "PHB 6",
		{"gpu:d", "cpu:1"}: "C2C 400", {"gpu:d", "nic:far"}: "P2C 48", {"gpu:d", "nic:local"}: "SYS 12",
		{"gpu:e", "nic:inner"}: "PIX 12", {"gpu:e", "nic:side"}: "PXB 12", {"cpu:0", "cpu:1"}: "SYS 16",
	} {
		for i := range 2 {
			path := g.Paths(node(t, g, ends[i]))[node(t, g, ends[1-i])]
			if got := fmt.Sprint(path.Class, path.GBs); got != want {
				t.Errorf("%s to %s is %s, want %s", ends[i], ends[1-i], got, want)
			}
		}
	}
}

func TestSpellingsGiveTheSameGraph(t *testing.T) {
	// The accent comes after the first kilobyte, and must survive every encoding.
	plain := strings.Replace(sample(t), "mlx5_3", "mlx5_é", 1)
	encode := func(e encoding.Encoding) string {
		text, err := e.NewEncoder().String(`<?xml version="1.1" encoding="UTF-16"?>` + strings.ReplaceAll(plain, "\n ", "\r\n\u00a0"))
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	for name, variant := range map[string]string{
		"byte-order mark":   "\ufeff" + plain,
		"UTF-16LE":          encode(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)),
		"UTF-16BE":          encode(unicode.UTF16(unicode.BigEndian, unicode.UseBOM)),
		"bare UTF-16LE":     encode(unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)),
		"bare UTF-16BE":     encode(unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)),
		"UTF-32LE":          encode(utf32.UTF32(utf32.LittleEndian, utf32.UseBOM)),
		"UTF-32BE":          encode(utf32.UTF32(utf32.BigEndian, utf32.UseBOM)),
		"Latin-1":           encode(charmap.ISO8859_1),
		"marked Latin-1":    "\ufeff" + encode(charmap.ISO8859_1),
		"CRLF":              strings.ReplaceAll(plain, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(plain, "\n", "\r"),
		"one line":          strings.ReplaceAll(plain, "\n", ""),
		"doctype":           "<!DOCTYPE system>\n<!-- -- a rule -- --><!-->" + plain + "\x1a\x00",
		"namespace":         strings.Replace(plain, "<system", `<system xmlns="urn:x" xmlns:a="urn:y"`, 1),
		"single quotes":     strings.ReplaceAll(plain, `"`, `'`),
		"spacing":           regexp.MustCompile(`="([^"]*)"`).ReplaceAllString(plain, "\t= \" $1 \"\n"),
		"non-breaking":      strings.ReplaceAll(plain, " ", "\u00a0"),
		"upper case":        strings.NewReplacer("MLX", "mlx", "É", "é").Replace(strings.ToUpper(plain)),
		"lower case":        strings.ToLower(plain),
		"nvidia-smi bus id": strings.ReplaceAll(plain, `"0000:`, `"00000000:`),
	} {
		t.Run(name, func(t *testing.T) {
			var got, want bytes.Buffer
			if parse(t, variant).WriteXML(&got) != nil || parse(t, plain).WriteXML(&want) != nil || got.String() != want.String() || !strings.Contains(got.String(), "mlx5_é") {
				t.Errorf("read as\n%s", &got)
			}
		})
	}
}

func TestBrokenFilesNameTheLineAndCause(t *testing.T) {
	const start = "<system>\n<cpu>\n"
	for text, want := range map[string]string{
		"":                                         "line 1: the file is empty",
		"\n{\"nodes\":[]}":                         "line 2: expected an XML element",
		"<graphs/>":                                "line 1: <graphs> starts a file for NCCL_GRAPH_FILE",
		"<topology/>":                              "line 1: the root element is <topology>",
		"<system/>\n<system/>":                     "line 2: <system> comes after the end",
		"</system>":                                "line 1: </system> closes nothing",
		start:                                      "line 3: the file ends while the <cpu> of line 2 is still open",
		start + `<pci busid="00`:                   "line 3: the file ends inside a tag",
		start + "<!-- note\n\n":                    "line 3: the file ends inside a tag or a comment",
		start + "<pci>\n</cpu>":                    "line 4: found </cpu> while the <pci> of line 3 is still open",
		start + "<pci link_width=16/>":             "line 3: not valid XML: unquoted",
		start + "\n pci busid=\"1\"/></cpu>":       `line 4: expected an XML element, found "pci busid`,
		start + `<pci busid="1" BUSID="2"/>`:       "line 3: <pci> has two busid attributes",
		start + `<pci busid="&bomb;"/>`:            "line 3: not valid XML: invalid character entity",
		"<!-- a\nb -->\r\n" + start + "<1>":        "line 5: not valid XML",
		start + strings.Repeat("<pci>", 1e5):       "deeper than the limit of 128",
		start + strings.Repeat("<pci/>", 2e5):      "more elements than the limit of 100000",
		start + strings.Repeat(" ", 17<<20):        "larger than the limit of 16 MiB",
		"<system>" + strings.Repeat("<cpu/>", 600): "more <cpu> elements than the limit of 256",
		start + strings.Repeat(`<pci class="0x03"/>`, 2000):   "more GPUs than the limit of 1024",
		start + "<pci" + strings.Repeat(` a="1"`, 100) + "/>": "more attributes than the limit of 64",
	} {
		_, err := graph.ReadXML("bad.xml", strings.NewReader(text))
		if err == nil || !strings.HasPrefix(err.Error(), "bad.xml: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %v, want %q", text, err, want)
		}
	}
}

func TestTooManyAttributesAreNeverHeld(t *testing.T) {
	text := "<system><cpu" + strings.Repeat(` a=""`, 200_000) + "/></system>"
	allocations := testing.AllocsPerRun(1, func() {
		if _, err := graph.ReadXML("bad.xml", strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), "<cpu> has more attributes") {
			t.Errorf("got %v", err)
		}
	})
	if allocations > 10_000 {
		t.Errorf("%g allocations", allocations)
	}
	oneCPU(t, `<pci busid="a" note="%s"/>`, strings.Repeat("a='1' ", 100))
}

func TestMisplacedElementsGetAWarning(t *testing.T) {
	g := oneCPU(t, "\n<net name=\"eth0\"/>")
	wantNote(t, g.Merge(oneCPU(t, "")), "", "line 2: skipped a <net> inside <cpu>; it belongs inside <nic>", true)
}

func FuzzReadXML(f *testing.F) {
	f.Add(sample(f))
	f.Add(`<system><cpu numaid="1"><pci busid="a"><gpu sm="90"><nvlink target="b" count="2"/><c2c bw="9" count="1"/></gpu>` +
		`<nic><net name="x" guid="1"/></nic></pci><pci busid="b" class="0x03"><pci class="0x068000"/></pci>` +
		`<pci busid="s"><pcilink target="t"/></pci><pci busid="t"/></cpu><cpu affinity="f,0"><nic><net guid="1"/></nic></cpu></system>`)
	f.Fuzz(func(t *testing.T, text string) {
		g, err := graph.ReadXML("fuzz.xml", strings.NewReader(text))
		if err != nil {
			return
		}
		checkShape(t, g)
		checkShape(t, g.Merge(g).Trim())
		if len(g.Nodes) < 12 && len(g.Hosts()) == 1 {
			planAndCheck(t, alike(g, 1))
			if len(g.Of(graph.Net)) > 0 {
				planAndCheck(t, alike(g, 2))
			}
		}
	})
}
