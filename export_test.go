package weft

import (
	"testing"

	"github.com/weftccl/weft/internal/plan/place"
)

// ClaimCores has the jobs of a test, which must not be parallel, planned for so many cores.
func ClaimCores(t *testing.T, cores int) {
	t.Cleanup(func() { findPlace = place.Find })
	findPlace = func(o place.Options) (*place.Placement, error) {
		p, err := place.Find(o)
		if err == nil {
			p.CPUs = make([]int, cores)
			for cpu := range cores {
				p.CPUs[cpu] = cpu
			}
		}
		return p, err
	}
}
