package weftprom

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/weftccl/weft"
)

func wantScrape(t *testing.T, collectors []prometheus.Collector, lines ...string) {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collectors...)
	response := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for _, line := range lines {
		if !strings.Contains(response.Body.String(), line+"\n") {
			t.Errorf("no %s in:\n%s", line, response.Body)
		}
	}
}

func TestTwoCommunicatorsOpenAndClosed(t *testing.T) {
	var collectors []prometheus.Collector
	for i, name := range []string{"data", "model"} {
		c, err := weft.Join(t.Context(), weft.Config{Transports: []string{"socket"}, SocketIfname: "lo"})
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		collectors = append(collectors, NewCollector(c, prometheus.Labels{"group": name}))
		if buf := make([]float32, 10); i == 1 && (weft.AllReduce(t.Context(), c, buf, buf, weft.Sum) != nil || c.Close() != nil) {
			t.Fatal("the allreduce failed")
		}
	}
	wantScrape(t, collectors, `weft_collective_calls_total{group="data",rank="0"} 0`, `weft_collective_bytes_total{group="model",rank="0"} 40`)
}

func TestEverySeries(t *testing.T) {
	stats := func() weft.Stats {
		return weft.Stats{
			Algorithms: map[string]map[string]uint64{"AllReduce": {"ring": 8}},
			GPUPaths:   map[string]uint64{"peer": 10},
			Peers: []weft.PeerStats{{
				Rank: 3, Host: "node\xff", Calls: 1, Bytes: 2, Waited: 1500 * time.Millisecond,
				Devices: []weft.DeviceStats{{Transport: "ib", Device: "mlx5_0", Sent: 4, Received: 5, Reconnects: 6, Damaged: 3}},
			}},
			DeviceCounters: map[string]map[string]uint64{"mlx5_0": {"port_rcv_errors": 7}},
		}
	}
	const peer, path = `{peer="3",peer_host="node?",rank="9"}`, `{device="mlx5_0",peer="3",peer_host="node?",rank="9",transport="ib"}`
	wantScrape(t, []prometheus.Collector{newCollector(9, stats, nil)},
		"weft_point_to_point_calls_total"+peer+" 1", "weft_point_to_point_bytes_total"+peer+" 2", "weft_wait_seconds_total"+peer+" 1.5",
		"weft_sent_bytes_total"+path+" 4", "weft_received_bytes_total"+path+" 5", "weft_reconnects_total"+path+" 6",
		"weft_damaged_records_total"+path+" 3",
		`weft_algorithm_calls_total{algorithm="ring",collective="AllReduce",rank="9"} 8`,
		`weft_gpu_calls_total{path="peer",rank="9"} 10`,
		`weft_rdma_events_total{counter="port_rcv_errors",device="mlx5_0",rank="9"} 7`)
}
