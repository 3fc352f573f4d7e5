package weftcmd

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/internal/tools/doctor"
)

func TestDoctorNamesTheShapedLink(t *testing.T) {
	if testing.Short() {
		t.Skip("measures six links")
	}
	// With every link shaped, the figures do not depend on how busy the cores are.
	net := netns.New(t, 3)
	net.Rail("eth0").Shape(200)
	net.Rail("eth1").Shape(200)
	net.Hosts[2].Run("tc", "qdisc", "replace", "dev", "eth1", "root", "tbf", "rate", "20mbit", "burst", "16k", "latency", "50ms")

	report := runDoctorJob(t, net, 6)
	for _, m := range report.Links {
		shaped := m.Rail == "socket eth1" && m.Hosts[1] == "host2"
		if m.Error != "" || m.PredictedGBs != 1.25 || shaped != (m.GBs[1] < 0.005) {
			t.Errorf("%+v", m)
		}
	}
	if !slices.ContainsFunc(report.Findings, func(f doctor.Finding) bool { return strings.HasPrefix(f.Text, "outlier: eth1 on host2,") }) {
		t.Error("the outlier is not named")
	}
}

func TestDoctorGoesOnPastADeadRail(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for a rail to time out")
	}
	net := netns.New(t, 2)
	net.Rail("eth0")
	net.Rail("eth1").Cut()
	net.Rail("eth2")
	for _, m := range runDoctorJob(t, net, 3).Links {
		if dead := m.Rail == "socket eth1"; dead != strings.HasPrefix(m.Error, "host1 could not reach host0") || dead == (m.GBs[0] > 0) {
			t.Errorf("%+v", m)
		}
	}
}

func runDoctorJob(t *testing.T, net *netns.Net, links int) doctor.Report {
	t.Helper()
	var err error
	var cmds []*netns.Cmd
	stdout, stderr := make([]bytes.Buffer, len(net.Hosts)), make([]bytes.Buffer, len(net.Hosts))
	for rank, host := range net.Hosts {
		env := append(testrank.Env(rank, len(net.Hosts), net.Hosts[0].Addr("eth0"), 29500), "WEFT_TIMEOUT=1m")
		cmd := host.Exec(append(testrank.Argv(t, "weft", env...), "doctor", "--format", "json")...)
		cmd.Stdout, cmd.Stderr = &stdout[rank], &stderr[rank]
		cmds = append(cmds, cmd)
		err = errors.Join(err, cmd.Start())
	}
	for _, cmd := range cmds {
		err = errors.Join(err, cmd.Wait())
	}
	var report doctor.Report
	if err := errors.Join(err, json.Unmarshal(stdout[0].Bytes(), &report)); err != nil || len(report.Links) != links {
		t.Fatal(err, &stdout[0], &stdout[1], &stderr[0], &stderr[1])
	}
	var text strings.Builder
	if err := report.WriteText(&text); err != nil {
		t.Fatal(err)
	}
	t.Log("\n" + text.String())
	return report
}
