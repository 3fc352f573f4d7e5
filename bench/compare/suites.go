package main

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
)

const (
	kib human.Size = 1 << 10
	mib human.Size = 1 << 20
)

var (
	transports  = []string{"shm", "socket"}
	collectives = []string{"allreduce", "broadcast", "reduce", "allgather", "reducescatter", "alltoall", "barrier", "pingpong"}
	sizes       = []human.Size{8, kib, 64 * kib, mib, 16 * mib, 128 * mib}
)

// A suite gives the defaults of some tables.
type suite struct {
	name        string
	against     rivalry
	ranks       []int
	collectives []string
	sizes       []human.Size
}

// rivalry says what weft is measured against.
type rivalry string

const (
	againstPeers rivalry = "best peer"
	againstAlgos rivalry = "best forced algorithm"
	againstPlain rivalry = "ordinary buffers"
)

func suites(cores int) []suite {
	many := []int{4, 8}
	if cores >= 16 {
		many = []int{8, 16}
	}
	return []suite{
		{"allreduce", againstPeers, []int{2}, collectives[:1], sizes},
		{"ranks", againstPeers, many, collectives[:1], sizes},
		{"collectives", againstPeers, []int{2, 3, 8}, collectives[1:], sizes[:5]},
		{"planner", againstAlgos, []int{2, 4, 8}, collectives[:1], sizes[:5]},
		{"alloc", againstPlain, []int{2, many[0]}, collectives[:1], sizes[2:]},
	}
}

// tables lists what the options ask for, with no times yet.
func (o *options) tables() (tables []*table, err error) {
	all := suites(runtime.NumCPU())
	names := []string{"all"}
	for _, s := range all {
		names = append(names, s.name)
	}
	err = errors.Join(among("--suite", o.suites, names), among("--transport", o.transports, transports),
		among("--collective", o.collectives, collectives), among("--peers", o.peers, peerNames))
	if o.rounds < 1 || o.loops < 1 || len(o.ranks) > 0 && slices.Min(o.ranks) < 2 {
		err = errors.Join(err, errors.New("want at least 1 round, 1 loop and 2 ranks"))
	}
	if err != nil {
		return nil, err
	}
	for _, s := range all {
		if slices.Contains(o.suites, s.name) || slices.Contains(o.suites, "all") {
			s.ranks, s.collectives, s.sizes = either(o.ranks, s.ranks), either(o.collectives, s.collectives), either(o.sizes, s.sizes)
			tables = append(tables, s.tables(o.transports)...)
		}
	}
	if len(tables) == 0 {
		return nil, errors.New("these flags select nothing to measure")
	}
	return tables, nil
}

func (s suite) tables(transports []string) (tables []*table) {
	for _, ranks := range s.ranks {
		for _, transport := range transports {
			if s.against == againstPlain && transport != "shm" {
				continue
			}
			t := &table{Against: s.against, Transport: transport, Ranks: ranks, Collectives: s.collectives, Sizes: s.sizes}
			for _, name := range s.collectives {
				sizes := s.sizes
				if name == "barrier" {
					sizes = []human.Size{0}
				}
				for _, size := range sizes {
					t.Cells = append(t.Cells, &cell{
						Collective: name, Size: size, Target: t.target(name, size, runtime.NumCPU()),
						Rivals: map[string][]float64{}, retired: map[string]bool{},
					})
				}
			}
			tables = append(tables, t)
		}
	}
	return tables
}

// meanTarget is for the geometric mean over the sizes of each collective but allreduce.
const meanTarget = 1.5

// target is the ratio that the project aims for in a cell, or 0.
func (t *table) target(collective string, size human.Size, cores int) float64 {
	switch {
	case t.Against == againstAlgos:
		return 1 / 1.1
	case t.Against == againstPlain && size >= mib && collective == "allreduce":
		return 1.5
	case t.Against == againstPlain:
		return 0
	case collective != "allreduce":
		return 0.95
	}
	var bySize map[string][6]float64
	switch {
	case t.Ranks == 2:
		bySize = map[string][6]float64{"shm": {2, 1.6, 3, 1.8, 1.8, 1.8}, "socket": {1.1, 1.15, 1.3, 1.15, 1.6, 1.6}}
	case t.Ranks > cores:
		bySize = map[string][6]float64{"shm": {1.3, 1.3, 2.3, 2.3, 2.3, 2.3}, "socket": {1.5, 1.5, 1.5, 1.3, 1.3, 1.3}}
	case t.Ranks >= 8:
		bySize = map[string][6]float64{"shm": {1.5, 1.5, 3, 3, 3, 3}, "socket": {1.2, 1.2, 1.3, 1.3, 1.5, 1.5}}
	}
	if i := slices.Index(sizes, size); i >= 0 {
		return bySize[t.Transport][i]
	}
	return 0
}

func either[T any](given, fallback []T) []T {
	if len(given) > 0 {
		return given
	}
	return fallback
}

func among(flag string, given, known []string) error {
	for _, name := range given {
		if !slices.Contains(known, name) {
			return fmt.Errorf("%s %q: want %s", flag, name, strings.Join(known, ", "))
		}
	}
	return nil
}
