// Package weftprom exports a communicator's statistics to Prometheus. It is a
// module of its own, so that weft does not depend on the Prometheus client.
package weftprom

import (
	"maps"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/weftccl/weft"
)

// NewCollector reads c.Stats at each scrape. Every series has the label rank,
// and the labels given, which may be nil. Two communicators in one registry need
// labels with the same names and different values.
func NewCollector(c *weft.Comm, labels prometheus.Labels) prometheus.Collector {
	return newCollector(c.Rank(), c.Stats, labels)
}

type collector struct {
	stats func() weft.Stats
	all   []*prometheus.Desc

	calls, bytes, algorithmCalls *prometheus.Desc
	gpuCalls                     *prometheus.Desc
	peerCalls, peerBytes, waited *prometheus.Desc
	sent, received, reconnects   *prometheus.Desc
	damaged, deviceCounter       *prometheus.Desc
}

func newCollector(rank int, stats func() weft.Stats, labels prometheus.Labels) *collector {
	fixed := prometheus.Labels{"rank": strconv.Itoa(rank)}
	maps.Copy(fixed, labels)
	c := &collector{stats: stats}
	describe := func(name, help string, variable ...string) *prometheus.Desc {
		desc := prometheus.NewDesc("weft_"+name+"_total", help, variable, fixed)
		c.all = append(c.all, desc)
		return desc
	}
	peer, path := []string{"peer", "peer_host"}, []string{"peer", "peer_host", "transport", "device"}
	c.calls = describe("collective_calls", "Collectives called.")
	c.bytes = describe("collective_bytes", "Sum of the collectives' sizes.")
	c.algorithmCalls = describe("algorithm_calls", "Collectives run by an algorithm.", "collective", "algorithm")
	c.gpuCalls = describe("gpu_calls", "Calls on GPU buffers that took a path.", "path")
	c.peerCalls = describe("point_to_point_calls", "Send and Recv calls with a peer.", peer...)
	c.peerBytes = describe("point_to_point_bytes", "Bytes of Send and Recv calls with a peer.", peer...)
	c.waited = describe("wait_seconds", "Time that calls have waited for a peer.", peer...)
	c.sent = describe("sent_bytes", "Bytes sent to a peer over a device.", path...)
	c.received = describe("received_bytes", "Bytes received from a peer over a device.", path...)
	c.reconnects = describe("reconnects", "Connections to a peer that were lost and made again.", path...)
	c.damaged = describe("damaged_records", "Records from a peer that arrived damaged, and were sent again.", path...)
	c.deviceCounter = describe("rdma_events", "An RDMA adapter's own counter, over all processes.", "device", "counter")
	return c
}

func (c *collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range c.all {
		descs <- desc
	}
}

func (c *collector) Collect(metrics chan<- prometheus.Metric) {
	emit := func(desc *prometheus.Desc, value float64, labels ...string) {
		for i, label := range labels {
			labels[i] = strings.ToValidUTF8(label, "?") // A host's name can be any bytes.
		}
		metric, err := prometheus.NewConstMetric(desc, prometheus.CounterValue, value, labels...)
		if err != nil {
			metric = prometheus.NewInvalidMetric(desc, err)
		}
		metrics <- metric
	}
	stats := c.stats()
	emit(c.calls, float64(stats.Calls))
	emit(c.bytes, float64(stats.Bytes))
	for collective, algorithms := range stats.Algorithms {
		for algorithm, calls := range algorithms {
			emit(c.algorithmCalls, float64(calls), collective, algorithm)
		}
	}
	for path, calls := range stats.GPUPaths {
		emit(c.gpuCalls, float64(calls), path)
	}
	for _, p := range stats.Peers {
		rank := strconv.Itoa(p.Rank)
		emit(c.peerCalls, float64(p.Calls), rank, p.Host)
		emit(c.peerBytes, float64(p.Bytes), rank, p.Host)
		emit(c.waited, p.Waited.Seconds(), rank, p.Host)
		for _, d := range p.Devices {
			emit(c.sent, float64(d.Sent), rank, p.Host, d.Transport, d.Device)
			emit(c.received, float64(d.Received), rank, p.Host, d.Transport, d.Device)
			emit(c.reconnects, float64(d.Reconnects), rank, p.Host, d.Transport, d.Device)
			emit(c.damaged, float64(d.Damaged), rank, p.Host, d.Transport, d.Device)
		}
	}
	for device, counters := range stats.DeviceCounters {
		for name, value := range counters {
			emit(c.deviceCounter, float64(value), device, name)
		}
	}
}
