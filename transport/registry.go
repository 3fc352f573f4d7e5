package transport

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/weftccl/weft/internal/base/errs"
)

const transportSetting = "WEFT_TRANSPORT"

var errNotListed = errors.New("not listed in " + transportSetting)

// Registry holds one rank's open transports and picks one for each link.
// Its methods are safe for concurrent use.
type Registry struct {
	log     *slog.Logger
	only    []string // as given; nil if any transport may be used
	entries []entry  // best first

	warned    sync.Map // the downgrades already warned of
	closeOnce sync.Once
	closeErr  error
}

// entry is a candidate with its endpoint, or with the reason it has none.
type entry struct {
	name     string
	endpoint Endpoint
	err      error
}

// Verdict says whether a rank can use a transport.
type Verdict struct {
	Name    string
	Used    bool
	Reason  string
	Devices []Device
}

// Open opens the candidates, which are listed best first. Of two with one name,
// the first stands. If only is not empty, it names those that may be used, as
// WEFT_TRANSPORT does; its order and letter case do not matter, "tcp" stands
// for "socket", and "all" for every candidate.
//
// A transport that cannot open, or that env.Encrypt rules out, is passed over: no
// link uses it, even as a fallback. It is an error if none is left,
// or if one reports a [SettingError].
func Open(ctx context.Context, env Env, candidates []Transport, only []string) (*Registry, error) {
	if env.Log == nil {
		env.Log = slog.Default()
	}
	if env.Place == nil {
		env.Place = placeAnywhere
	}
	if slices.Contains(candidates, nil) {
		return nil, errors.New("a transport in the list of candidates is nil")
	}
	if err := env.Encrypt.check(); err != nil {
		return nil, err
	}
	allowed, err := resolveNames(only, candidates)
	if err != nil {
		return nil, settingError(only, err)
	}
	r := &Registry{log: env.Log}
	if len(allowed) > 0 {
		r.only = slices.Clone(only)
	}
	for i, t := range candidates {
		name := t.Name()
		if slices.ContainsFunc(candidates[:i], named(name)) {
			continue
		}
		if len(allowed) > 0 && !slices.Contains(allowed, name) {
			r.entries = append(r.entries, entry{name: name, err: errNotListed})
			continue
		}
		if !env.Encrypt.allows(t) {
			r.entries = append(r.entries, entry{name: name, err: errNotConfidential})
			continue
		}
		switch endpoint, err := t.Open(ctx, env); {
		case err == nil:
			r.entries = append(r.entries, entry{name: name, endpoint: endpoint})
		case errs.IsSetting(err) || ctx.Err() != nil:
			return nil, errors.Join(fmt.Errorf("transport %s: %w", name, err), r.Close())
		default:
			r.entries = append(r.entries, entry{name: name, err: err})
		}
	}
	if len(r.Names()) == 0 {
		return nil, r.noneOpened()
	}
	r.logPassedOver(allowed)
	return r, nil
}

func placeAnywhere(devices []Device) {
	for i := range devices {
		devices[i].PathGBs = devices[i].GBs
		devices[i].Near = true
	}
}

// resolveNames returns the candidates' names that only selects, or nil for all.
func resolveNames(only []string, candidates []Transport) ([]string, error) {
	var known, allowed []string
	for _, t := range candidates {
		known = append(known, t.Name())
	}
	all := false
	for _, given := range only {
		switch name := strings.ToLower(strings.TrimSpace(given)); {
		case name == "":
		case slices.Contains(known, name): // first, since a program's own transport may be named tcp
			allowed = append(allowed, name)
		case name == "tcp" && slices.Contains(known, "socket"):
			allowed = append(allowed, "socket")
		case name == "all":
			all = true
		default:
			return nil, fmt.Errorf("no transport is named %q; choose from %s", name, strings.Join(known, ", "))
		}
	}
	if all {
		return nil, nil
	}
	return allowed, nil
}

func settingError(only []string, err error) error {
	return &SettingError{Name: transportSetting, Value: strings.Join(only, ","), Err: err}
}

// blameSetting attributes err to WEFT_TRANSPORT, if that narrowed the choice.
func (r *Registry) blameSetting(err error) error {
	if r.only == nil {
		return err
	}
	return settingError(r.only, err)
}

func (r *Registry) noneOpened() error {
	err := errors.New("no transport can be used")
	for _, e := range r.entries {
		if !errors.Is(e.err, errNotListed) {
			err = fmt.Errorf("%w; %s: %w", err, e.name, e.err)
		}
	}
	return r.blameSetting(err)
}

func (r *Registry) logPassedOver(allowed []string) {
	for _, e := range r.entries {
		switch {
		case e.err == nil:
		case slices.Contains(allowed, e.name):
			r.log.Warn("a transport listed in "+transportSetting+" cannot be used", "transport", e.name, "reason", e.err)
		default:
			r.log.Debug("transport passed over", "transport", e.name, "reason", e.err)
		}
	}
}

// Names lists the transports that opened, best first.
func (r *Registry) Names() []string {
	var names []string
	for _, e := range r.entries {
		if e.endpoint != nil {
			names = append(names, e.name)
		}
	}
	return names
}

// Endpoint returns the open transport of that name, or nil.
func (r *Registry) Endpoint(name string) Endpoint {
	for _, e := range r.entries {
		if e.name == name {
			return e.endpoint
		}
	}
	return nil
}

// Report gives a verdict on every candidate, best first.
func (r *Registry) Report() []Verdict {
	report := make([]Verdict, len(r.entries))
	for i, e := range r.entries {
		if e.endpoint != nil {
			report[i] = Verdict{Name: e.name, Used: true, Reason: "available", Devices: e.endpoint.Devices()}
			continue
		}
		report[i] = Verdict{Name: e.name, Reason: e.err.Error()}
		if found, ok := errors.AsType[*NoDeviceError](e.err); ok {
			report[i].Devices = slices.Clone(found.Devices)
		}
	}
	return report
}

// Close closes the endpoints. Every Conn must be closed first.
func (r *Registry) Close() error {
	r.closeOnce.Do(func() {
		for _, e := range r.entries {
			if e.endpoint == nil {
				continue
			}
			if err := e.endpoint.Close(); err != nil {
				r.closeErr = errors.Join(r.closeErr, fmt.Errorf("close transport %s: %w", e.name, err))
			}
		}
	})
	return r.closeErr
}
