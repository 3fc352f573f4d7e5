package bucket_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/examples/bucket"
)

func TestBucketsFillAndReportFailure(t *testing.T) {
	c, err := weft.Join(t.Context(), weft.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	g := bucket.New([]int{1, 3, 5, 1}, 16)
	step := func() error {
		for i := range 4 {
			g.Next()[0] = float32(i + 1)
			g.Ready(t.Context(), c)
		}
		return g.Wait()
	}
	if err := errors.Join(step(), step()); err != nil || !slices.Equal(g.All(), []float32{1, 2, 0, 0, 3, 0, 0, 0, 0, 4}) {
		t.Errorf("got %v, %v", g.All(), err)
	}
	if stats := c.Stats(); stats.Calls != 6 || stats.Bytes != 80 {
		t.Errorf("two steps of three buckets made %d calls on %d bytes", stats.Calls, stats.Bytes)
	}
	c.Abort(errors.New("on purpose"))
	if step() == nil {
		t.Error("a step on a broken communicator succeeded")
	}
}
