package planview_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/graph"
	"github.com/weftccl/weft/internal/tools/planview"
)

// domain has two hosts, each with two GPUs and a port.
func domain(t *testing.T) []*graph.Graph {
	const gpu = `<pci busid="g%[1]d"><gpu dev="%[1]d" sm="100"><nvlink count="18" tclass="0x068000"/></gpu></pci>`
	inside := fmt.Sprintf(gpu, 0) + fmt.Sprintf(gpu, 1) + `<pci busid="n"><nic><net name="mlx5_0" dev="0" speed="50000"/></nic></pci>`
	g, err := graph.ReadXML("domain.xml", strings.NewReader(fmt.Sprintf(`<system><cpu host_hash="0xb">%s</cpu><cpu host_hash="0xa">%[1]s</cpu></system>`, inside)))
	if err != nil {
		t.Fatal(err)
	}
	return []*graph.Graph{g}
}

// NCCL looks a device up by its number on its host, with the host's number in the top byte.
func TestNCCLGraphOfADomain(t *testing.T) {
	const second = "0x100000000000000"
	for _, c := range []struct {
		job        planview.Job
		gpus, nets []string
	}{
		{planview.Job{Hosts: 1}, []string{"0", second, "0x100000000000001", "1"}, nil},
		{planview.Job{Hosts: 1, RanksPerHost: 1}, []string{"0", second}, nil},
		{planview.Job{Hosts: 2}, []string{"0", second, "0x100000000000001", "1"}, []string{"0", second}},
	} {
		c.job.Machines = domain(t)
		data, err := planview.NCCLGraph(c.job)
		if err != nil {
			t.Fatal(err)
		}
		devices := func(name, text string) (devs []string) {
			for _, match := range regexp.MustCompile(`<`+name+` dev="(\w+)"`).FindAllStringSubmatch(text, -1) {
				devs = append(devs, match[1])
			}
			return slices.Sorted(slices.Values(devs))
		}
		for _, channel := range strings.Split(string(data), "<channel>")[1:] {
			if got := devices("gpu", channel); !slices.Equal(got, c.gpus) {
				t.Fatalf("a channel has the GPUs %v, want %v", got, c.gpus)
			}
		}
		if got := slices.Compact(devices("net", string(data))); !slices.Equal(got, c.nets) {
			t.Errorf("the ports are %v, want %v", got, c.nets)
		}
	}
}

func TestAJobOnADomainHasAllItsHosts(t *testing.T) {
	text := string(render(t, planview.Job{Machines: domain(t), Hosts: 1}, (*planview.Report).WriteText))
	for _, want := range []string{"4 ranks at GPUs on 2 hosts", "NVLink domain of 2 hosts", "mlx5_0", "721.8"} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in\n%s", want, text)
		}
	}
}
