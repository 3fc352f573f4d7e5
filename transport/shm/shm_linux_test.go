package shm

import (
	"testing"

	"github.com/weftccl/weft/transport/transporttest"
)

func TestConformance(t *testing.T) {
	transporttest.Run(t, New(), transporttest.Options{})
}
