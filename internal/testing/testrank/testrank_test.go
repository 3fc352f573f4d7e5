package testrank

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestMain(m *testing.M) {
	Main(m, Roles{"fail": WithParam(func(rank string) error {
		if os.Getenv("RANK") == rank {
			return os.ErrInvalid
		}
		fmt.Println("passed")
		return nil
	})})
}

func TestSpawnReportsAFailedRole(t *testing.T) {
	stdout, stderr, err := Spawn(t, 3, "fail", Param(t, "1"))
	if err == nil || strings.Count(stdout, "passed") != 2 || !strings.Contains(stderr, os.ErrInvalid.Error()) {
		t.Errorf("%v\n%s%s", err, stdout, stderr)
	}
}
