package launch

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/weftccl/weft/internal/host/settings"
	"github.com/weftccl/weft/transport"
)

// maxSize is far above any real job, and stops a mistyped size from sizing tables.
const maxSize = 1 << 24

// environ reads variables and keeps the first error.
type environ struct {
	getenv func(string) string
	marker string // the variable that picked the launcher
	err    error
}

func (e *environ) get(name string) string { return settings.Clean(e.getenv(name)) }

func (e *environ) fail(name, format string, args ...any) {
	if e.err == nil {
		e.err = &transport.SettingError{Name: name, Value: e.getenv(name), Err: fmt.Errorf(format, args...)}
	}
}

func (e *environ) text(name string) string {
	value := e.get(name)
	if value == "" {
		e.fail(e.marker, "%s is not set: set it too, or unset %s", name, e.marker)
	}
	return value
}

func (e *environ) number(name string, least, most int) int {
	n, err := strconv.Atoi(e.text(name))
	if err != nil || n < least || n > most {
		e.fail(name, "want a whole number from %d to %d", least, most)
	}
	return n
}

// place reads the rank and the size.
func (e *environ) place(rank, size string) Job {
	job := Job{Rank: e.number(rank, 0, maxSize-1), Size: e.number(size, 1, maxSize)}
	if job.Rank >= job.Size {
		e.fail(rank, "want a rank below %s=%q", size, e.get(size))
	}
	if e.get("WORLD_SIZE") != "" && e.number("WORLD_SIZE", 1, maxSize) != job.Size {
		e.fail("WORLD_SIZE", "the launcher says %s=%q: correct WORLD_SIZE or unset it", size, e.get(size))
	}
	return job
}

// network reads the settings that bind the ports which weft picks here.
func (e *environ) network() (n Network) {
	_, err := new(settings.Given).Fill(&n, settings.Quiet(e.getenv), nil)
	e.err = cmp.Or(e.err, err)
	return n
}

func (e *environ) host(name string) string {
	host := e.text(name)
	if inner, ok := strings.CutPrefix(host, "["); ok && strings.HasSuffix(inner, "]") {
		host = strings.TrimSuffix(inner, "]")
	}
	if _, err := netip.ParseAddr(host); err != nil && strings.ContainsAny(host, ":/[], \t") {
		e.fail(name, "want one host name or IP address, with no port")
	}
	return host
}

func (e *environ) port(name string) int { return e.number(name, 1, 1<<16-1) }

func hostPort(host string, port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }
