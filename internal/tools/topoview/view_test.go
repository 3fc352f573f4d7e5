package topoview_test

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"errors"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/tools/topoview"
)

const sample = "../../../graph/testdata/eight-gpus.xml"

func read(t *testing.T, inside string) *graph.Graph {
	t.Helper()
	g, err := graph.ReadXML("test", strings.NewReader(`<system><cpu numaid="0" affinity="10f">`+inside+`</cpu></system>`))
	if err != nil {
		t.Fatal(err)
	}
	return g
}

const small = `<pci busid="s" class="0x060400" link_speed="16" link_width="16">
	<pci busid="g" link_speed="16" link_width="16"><gpu sm="80"><nvlink count="2" tclass="0x068000"/></gpu></pci>
	<pci busid="n" link_speed="" link_width="8"><nic><net name="mlx5_0" speed="200000"/></nic></pci></pci>`

func TestText(t *testing.T) {
	const want = `1 NUMA node, 1 GPU, 1 NIC, 1 port. Bandwidth is in GB/s each way.

NUMA 0 (CPUs 0-3,8)
└─ PCI s  24 GB/s, shared by 30 GB/s of devices
   ├─ GPU 0 (g, sm80)  24 GB/s
   └─ NIC n  6 GB/s (assumed)  <- bottleneck: 25 GB/s below it
      └─ mlx5_0 (RDMA)  25 GB/s

GPU and side links
  GPU 0  NVLink  40 GB/s  to NVSwitch

Nearest ports
  GPU 0  PIX  6 GB/s  mlx5_0

Notes
  NIC n: PCI speed unknown, assumed 8 GT/s
`
	if got := string(topoview.Text(read(t, small))); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func TestJSON(t *testing.T) {
	data, err := topoview.JSON(read(t, small))
	var compact bytes.Buffer
	if err != nil || json.Compact(&compact, data) != nil {
		t.Fatal(err, string(data))
	}
	for _, want := range []string{
		`{"id":"net:mlx5_0","kind":"net","busid":"","name":"mlx5_0","rdma":true,"index":0}`,
		`{"from":"cpu:0","to":"pci:s","kind":"pci","gbs":24,"assumed":false}`,
		`{"from":"pci:s","to":"nic:n","kind":"pci","gbs":6,"assumed":true,"bottleneck":true}`,
		`{"from":"gpu:g","to":"nvswitch","kind":"nvlink","gbs":40,"assumed":false}`,
	} {
		if !strings.Contains(compact.String(), want) {
			t.Errorf("no %s in %s", want, &compact)
		}
	}
}

type box struct {
	X      int `xml:"x,attr"`
	Y      int `xml:"y,attr"`
	Width  int `xml:"width,attr"`
	Height int `xml:"height,attr"`
}

// drawing returns the words and the boxes of a picture.
func drawing(t *testing.T, svg []byte) (words []string, frame box, boxes []box) {
	t.Helper()
	decoder := xml.NewDecoder(bytes.NewReader(bytes.Replace(svg, []byte(`<rect width="100%" height="100%"`), []byte("<path"), 1)))
	var picture struct {
		box
		Words []string `xml:"text"`
		Boxes []box    `xml:"rect"`
	}
	if err := decoder.Decode(&picture); err != nil {
		t.Fatal(err)
	}
	return picture.Words, picture.box, picture.Boxes
}

func TestSVGShowsEveryNodeInTheClear(t *testing.T) {
	g, err := graph.ReadFile(sample)
	if err != nil {
		t.Fatal(err)
	}
	words, frame, boxes := drawing(t, topoview.SVG(g))
	if len(boxes) != len(g.Nodes) || !slices.Contains(words, "GPU 7") || !slices.Contains(words, "bottleneck") {
		t.Errorf("%d boxes for %d nodes, with the words %q", len(boxes), len(g.Nodes), words)
	}
	for i, a := range boxes {
		if a.X < 0 || a.Y < 0 || a.X+a.Width > frame.Width || a.Y+a.Height > frame.Height {
			t.Errorf("%+v is outside %+v", a, frame)
		}
		for _, b := range boxes[:i] {
			if a.X < b.X+b.Width && b.X < a.X+a.Width && a.Y < b.Y+b.Height && b.Y < a.Y+a.Height {
				t.Errorf("%+v overlaps %+v", a, b)
			}
		}
	}
}

func TestNamesStayText(t *testing.T) {
	const name = `"]<b>&\`
	g := read(t, `<nic><net name="&quot;]&lt;b>&amp;\"/><net name="a&#x9b;b"/></nic>`)
	if words, _, _ := drawing(t, topoview.SVG(g)); !slices.Contains(words, name) {
		t.Errorf("the picture says %q", words)
	}
	if outside := regexp.MustCompile(`"(\\.|[^"\\\n])*"`).ReplaceAll(topoview.DOT(g), nil); bytes.ContainsAny(outside, `"<&\`) {
		t.Errorf("a name escapes its string in\n%s", topoview.DOT(g))
	}
	if text := topoview.Text(g); bytes.ContainsRune(text, 0x9b) {
		t.Errorf("a control character is in %q", text)
	}
}

func TestGraphvizDrawsTheDOT(t *testing.T) {
	dot := testenv.Program(t, "dot")
	machine, err := graph.ReadFile(sample)
	if err != nil {
		t.Fatal(err)
	}
	for want, g := range map[string]*graph.Graph{
		"GPU 7": machine, `"];x[<b>&amp;\N\`: read(t, `<nic><net name="&quot;];x[&lt;b>&amp;amp;\N\"/></nic>`),
	} {
		var warnings bytes.Buffer
		cmd := exec.CommandContext(t.Context(), dot, "-Tsvg")
		cmd.Stdin = bytes.NewReader(topoview.DOT(g))
		cmd.Stderr = &warnings
		out, err := cmd.Output()
		var picture struct {
			Words []string `xml:"g>g>text"`
		}
		if err := errors.Join(err, xml.Unmarshal(out, &picture)); err != nil || !slices.Contains(picture.Words, want) {
			t.Errorf("want %q in %q: %v %s", want, picture.Words, err, &warnings)
		}
	}
}

func TestANoteNamesItsNodeOnce(t *testing.T) {
	const link = `<nvlink count="many" tclass="0x068000"/>`
	text := topoview.Text(read(t, `<pci busid="a"><gpu>`+link+`<nvlink target="b"/></gpu></pci><pci busid="b"><gpu/></pci>`))
	if !bytes.Contains(text, []byte("GPU 0: its architecture")) || bytes.Contains(text, []byte("GPU 0, GPU 0")) {
		t.Errorf("got\n%s", text)
	}
}
