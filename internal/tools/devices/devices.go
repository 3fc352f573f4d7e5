// Package devices lists the devices that a rank would use, and why not the rest.
package devices

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/base/human"
	"github.com/weftccl/weft/internal/plan/place"
	"github.com/weftccl/weft/internal/plan/view"
	"github.com/weftccl/weft/transport"
)

// Row is one device or, with no name, a transport that has none.
type Row struct {
	Transport string
	transport.Device

	Paths view.GPUPaths // of a GPU
}

// List is the rows of a machine, best transport first, and then its GPUs.
type List []Row

// OnThisMachine opens the transports as a rank would, and closes them again.
func OnThisMachine(ctx context.Context, cfg weft.Config) (List, error) {
	registry, err := cfg.OpenRegistry(ctx)
	if err != nil {
		return nil, err
	}
	list := fromReport(registry.Report())
	placement, err := place.Find(place.Options{TopoFile: cfg.TopoFile})
	if err == nil {
		list = append(list, gpusOnThisMachine(cfg, placement.Describe("", registry).Hardware, list)...)
	}
	return list, errors.Join(err, registry.Close())
}

func fromReport(report []transport.Verdict) List {
	list := List{}
	for _, v := range report {
		if len(v.Devices) == 0 {
			list = append(list, Row{Transport: v.Name, Device: transport.Device{Used: v.Used, Reason: v.Reason}})
		}
		for _, d := range v.Devices {
			switch {
			case d.Used && !v.Used:
				d.Used, d.Reason = false, v.Reason
			case d.Used && !d.Near:
				d.Reason += "; stands by, since others are nearer to this rank"
			}
			list = append(list, Row{Transport: v.Name, Device: d})
		}
	}
	return list
}

// Label is the device's name, with its port if it has one.
func (r Row) Label() string {
	if r.Port > 0 {
		return fmt.Sprintf("%s:%d", r.Name, r.Port)
	}
	return r.Name
}

// MarshalJSON puts the transport's own details beside the common fields.
func (r Row) MarshalJSON() ([]byte, error) {
	fields := map[string]any{}
	maps.Copy(fields, r.Details)
	maps.Copy(fields, map[string]any{
		"transport": r.Transport, "name": r.Name, "gbs": r.GBs, "assumed": r.Assumed, "used": r.Used, "reason": r.Reason,
	})
	if r.Port > 0 {
		fields["port"] = r.Port
	}
	if r.PCIPath != "" {
		fields["pci_path"] = r.PCIPath
	}
	if r.Paths != nil {
		fields["paths"] = r.Paths
	} else if r.Used {
		fields["path_gbs"], fields["near"] = r.PathGBs, r.Near
	}
	return json.Marshal(fields)
}

// Speed gives the device's own speed, and what its path leaves of it.
func (r Row) Speed() string {
	if r.GBs <= 0 {
		return "-"
	}
	speed := human.GBs(r.GBs) + " GB/s"
	if r.Assumed {
		speed += " (assumed)"
	}
	if r.Used && r.PathGBs > 0 && r.PathGBs < r.GBs {
		speed += ", " + human.GBs(r.PathGBs) + " over its path"
	}
	return speed
}

// WriteText writes a table, and another of the paths out of any GPUs.
func (l List) WriteText(w io.Writer) error {
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(out, "TRANSPORT\tDEVICE\tSPEED\tUSED\tREASON")
	var paths view.GPUPaths
	for _, r := range l {
		paths = append(paths, r.Paths...)
		used, reason := "no", r.Reason
		if r.Used {
			used = "yes"
		}
		var details []string
		for _, key := range slices.Sorted(maps.Keys(r.Details)) {
			details = append(details, fmt.Sprintf("%s=%v", key, r.Details[key]))
		}
		if details != nil {
			reason += " (" + strings.Join(details, ", ") + ")"
		}
		fmt.Fprintf(out, "%s\t%s\t%s\t%s\t%s\n", r.Transport, human.Printable(cmp.Or(r.Label(), "-")), r.Speed(), used, human.Printable(reason))
	}
	var section bytes.Buffer
	paths.AppendText(&section, "Paths that GPU buffers would try")
	if err := out.Flush(); err != nil {
		return err
	}
	_, err := section.WriteTo(w)
	return err
}
