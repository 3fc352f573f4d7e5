package main

import (
	"context"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/testrank"
)

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{"gomlx": func() error { return run(context.Background()) }})
}

// No rank alone sees enough to learn all the weights.
func TestRanksLearnTogether(t *testing.T) {
	stdout, stderr, err := testrank.Spawn(t, 2, "gomlx")
	if err != nil || strings.Count(stdout, "weights [2.00 -3.00 0.50 1.00], bias 4.00") != 2 {
		t.Errorf("%v\n%s%s", err, stdout, stderr)
	}
}
