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
	types       = []string{"float32", "bfloat16"}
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
	againstBuild rivalry = "another build"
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

// revisionSuite has every size that weft bench runs by default.
func revisionSuite() suite {
	s := suite{against: againstBuild, ranks: []int{2}, collectives: collectives[:1]}
	for size := sizes[0]; size <= slices.Max(sizes); size *= 2 {
		s.sizes = append(s.sizes, size)
	}
	return s
}

// tables lists what the options ask for, with no times yet.
func (o *options) tables() (tables []*table, err error) {
	all := suites(runtime.NumCPU())
	names := []string{"all"}
	for _, s := range all {
		names = append(names, s.name)
	}
	err = errors.Join(among("--suite", o.suites, names), among("--transport", o.transports, transports),
		among("--collective", o.collectives, collectives), among("--type", []string{o.typ}, types), among("--peers", o.peers, peerNames))
	if o.rounds < 1 || o.loops < 1 || len(o.ranks) > 0 && slices.Min(o.ranks) < 2 {
		err = errors.Join(err, errors.New("want at least 1 round, 1 loop and 2 ranks"))
	}
	if err != nil {
		return nil, err
	}
	if o.revision != "" {
		all = []suite{revisionSuite()}
	} else if !slices.Contains(o.suites, "all") {
		all = slices.DeleteFunc(all, func(s suite) bool { return !slices.Contains(o.suites, s.name) })
	}
	for _, s := range all {
		s.ranks = either(o.ranks, s.ranks)
		s.collectives = either(o.collectives, s.collectives)
		s.sizes = either(o.sizes, s.sizes)
		tables = append(tables, s.tables(o.transports)...)
	}
	for _, t := range tables {
		t.Type, t.Rewrite = o.typ, o.rewrite
		t.Protected = o.protected && t.Transport == "socket" && t.Against == againstPeers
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
			t := &table{Against: s.against, Transport: transport, Ranks: ranks, Type: types[0], Collectives: s.collectives, Sizes: s.sizes}
			for _, name := range s.collectives {
				sizes := s.sizes
				if name == "barrier" {
					sizes = []human.Size{0}
				}
				for _, size := range sizes {
					t.Cells = append(t.Cells, &cell{
						Collective: name, Size: size,
						Rivals: map[string][]float64{}, CPU: map[string][]float64{}, retired: map[string]bool{},
					})
				}
			}
			tables = append(tables, t)
		}
	}
	return tables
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
