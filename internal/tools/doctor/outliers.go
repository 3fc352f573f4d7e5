package doctor

import (
	"fmt"
	"slices"
	"strings"
)

const (
	linkCheck = "links"

	// A link is an outlier with less than this share of a healthy one's bandwidth,
	slowShare = 0.6
	// or with this many times its latency, and this many microseconds more.
	lateFactor, lateMicros = 4, 100
)

func (m *Measurement) gbs() float64 { return min(m.GBs[0], m.GBs[1]) }

// efficiency is the share of the prediction that was reached. To pass the
// prediction, as virtual links do, earns nothing.
func (m *Measurement) efficiency() float64 {
	if m.gbs() >= m.PredictedGBs {
		return 1
	}
	return m.gbs() / m.PredictedGBs
}

func (m *Measurement) figures() string {
	if m.Error != "" {
		return m.Error
	}
	return fmt.Sprintf("%.3g GB/s and %.0f µs", m.gbs(), m.LatencyMicros)
}

// healthy is a link at the upper quartile of a rail, so that it stays a fair
// standard when most links are slow. It is nil if none works.
func healthy(links []*Measurement) *Measurement {
	var gbs, micros, predicted []float64
	for _, m := range links {
		if m.Error == "" {
			gbs = append(gbs, m.gbs())
			micros = append(micros, m.LatencyMicros)
			predicted = append(predicted, m.PredictedGBs)
		}
	}
	if gbs == nil {
		return nil
	}
	slices.Sort(gbs)
	slices.Sort(micros)
	slices.Sort(predicted)
	low := (len(gbs) - 1) / 4
	high := len(gbs) - 1 - low
	return &Measurement{Rail: links[0].Rail, GBs: [2]float64{gbs[high], gbs[high]}, LatencyMicros: micros[low], PredictedGBs: predicted[high]}
}

// judgeLinks compares the links of each rail, and then the rails with their
// predictions and with each other.
func (r *Report) judgeLinks() {
	slices.SortStableFunc(r.Links, func(a, b Measurement) int { return strings.Compare(a.Rail, b.Rail) })
	var rails [][]*Measurement
	for i := range r.Links {
		if i == 0 || r.Links[i].Rail != r.Links[i-1].Rail {
			rails = append(rails, nil)
		}
		rails[len(rails)-1] = append(rails[len(rails)-1], &r.Links[i])
	}
	before := len(r.Findings)
	standards := make([]*Measurement, len(rails))
	for i, links := range rails {
		standards[i] = healthy(links)
	}
	for i, links := range rails {
		standard := standards[i]
		if standard == nil {
			for _, m := range links {
				m.Verdict = "failed"
			}
			r.add(linkCheck, Warning, "check its addresses, routes and firewall, or leave it out with WEFT_SOCKET_IFNAME or WEFT_IB_HCA",
				"%s joins no two hosts: %s", links[0].Rail, links[0].Error)
			continue
		}
		r.judgeHosts(links, standard)
		r.judgeRail(links, standard, standards)
	}
	if len(r.Findings) == before && len(r.Links) > 0 {
		r.ok(linkCheck, "no outlier")
	}
}

const cableRemedy = "check the cable, the switch port, error counters (ethtool -S), traffic shaping (tc qdisc) and other load there"

// judgeHosts blames a host if all its links are bad, and otherwise the link.
func (r *Report) judgeHosts(links []*Measurement, standard *Measurement) {
	all, bad := map[string]int{}, map[string]int{}
	for _, m := range links {
		late := m.LatencyMicros > max(lateFactor*standard.LatencyMicros, standard.LatencyMicros+lateMicros)
		if m.Error != "" {
			m.Verdict = "failed"
		} else if late || min(m.gbs(), m.PredictedGBs) < slowShare*min(standard.gbs(), standard.PredictedGBs) {
			m.Verdict = "outlier"
		}
		for _, h := range m.Hosts {
			all[h]++
			if m.Verdict != "" {
				bad[h]++
			}
		}
	}
	named := map[string]bool{}
	for _, m := range links {
		explained := m.Verdict == ""
		for end, h := range m.Hosts {
			if all[h] < 2 || bad[h] < all[h] {
				continue
			}
			explained = true
			if !named[h] {
				named[h] = true
				r.add(linkCheck, Warning, cableRemedy, "outlier: %s on %s, with all %d hosts tried: %s, against %s elsewhere on %s",
					m.Devices[end], h, all[h], m.figures(), standard.figures(), m.Rail).Hosts = []string{h}
			}
		}
		if !explained {
			r.add(linkCheck, Warning, "check the switches and routes between them", "outlier: the path between %s and %s: %s, against %s elsewhere on %s",
				m.Hosts[0], m.Hosts[1], m.figures(), standard.figures(), m.Rail).Hosts = m.Hosts[:]
		}
	}
}

func (r *Report) judgeRail(links []*Measurement, standard *Measurement, standards []*Measurement) {
	const farBelow = 0.5
	if standard.efficiency() >= farBelow || strings.HasPrefix(standard.Rail, "shm ") {
		return
	}
	where := "on every pair of hosts"
	var hosts []string
	if len(links) == 1 {
		hosts = links[0].Hosts[:]
		where = "between " + strings.Join(hosts, " and ")
	}
	// Only a like rail is a fair standard: one TCP connection cannot fill a fast port.
	transport, _, _ := strings.Cut(standard.Rail, " ")
	better := slices.IndexFunc(standards, func(s *Measurement) bool {
		return s != nil && strings.HasPrefix(s.Rail, transport+" ") && standard.gbs() < slowShare*s.gbs() && standard.efficiency() < slowShare*s.efficiency()
	})
	if better < 0 {
		r.add(linkCheck, Warning, "if the ports' speed is right, "+cableRemedy+"; TCP may also be short of cores",
			"%s reaches %.3g of a predicted %.3g GB/s %s", standard.Rail, standard.gbs(), standard.PredictedGBs, where).Hosts = hosts
		return
	}
	for _, m := range links {
		if m.Verdict == "" {
			m.Verdict = "outlier"
		}
	}
	r.add(linkCheck, Warning, cableRemedy, "outlier: %s reaches %.3g of a predicted %.3g GB/s %s, while %s reaches %.3g",
		standard.Rail, standard.gbs(), standard.PredictedGBs, where, standards[better].Rail, standards[better].gbs()).Hosts = hosts
}
