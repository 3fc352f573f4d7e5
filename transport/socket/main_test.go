package socket_test

import (
	"testing"

	"github.com/weftccl/weft/internal/testing/testrank"
	"github.com/weftccl/weft/transport/socket"
)

func TestMain(m *testing.M) {
	testrank.Main(m, testrank.Roles{
		"end":           socket.PlayEnd,
		"checked calls": checkedCalls,
		"timed calls":   testrank.WithParam(timedCalls),
	})
}
