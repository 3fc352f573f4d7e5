package cuda

import (
	"errors"
	"strings"
	"testing"

	"github.com/weftccl/weft/internal/testing/testenv"
)

func TestLoadSaysWhatIsWrongWithTheDriver(t *testing.T) {
	build := func(body string) string {
		return testenv.CC(t, "int cuDriverGetVersion(int *v) {"+body+"}", "-shared", "-fPIC")
	}
	for _, c := range []struct {
		file, want string
		noGPU      bool
	}{
		{"/nowhere/libcuda.so.1", "does not load", true},
		{build("return 34;"), "the toolkit's stub", true},
		{build("*v = 11040; return 0;"), "runs CUDA 11.4, and weft needs CUDA 12.0", false},
		{build("*v = 12000; return 0;"), "it has no cu", false},
	} {
		_, err := loadFile(c.file)
		if err != nil && strings.Contains(err.Error(), "this build loads no libraries") {
			t.Skip(err)
		}
		if err == nil || !strings.Contains(err.Error(), c.want) || errors.Is(err, ErrNoGPU) != c.noGPU {
			t.Errorf("got %v, want an error with %q", err, c.want)
		}
	}
}
