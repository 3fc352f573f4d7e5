package launch

import (
	"cmp"
	"errors"
	"regexp"

	"github.com/weftccl/weft/internal/host/netif"
)

// slurmPorts lie below the ports that Linux hands out by itself.
var slurmPorts = netif.PortRange{First: 20000, Last: 29972} // a prime count

// fromSlurm has the ranks meet on the step's first host. srun gives no port,
// so every rank derives the same one from the job and step numbers.
func fromSlurm(env *environ) Job {
	job := env.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
	if job.Size > 1 {
		job.Addr = hostPort(slurmHost(env), slurmPort(env))
	}
	return job
}

func slurmHost(env *environ) string {
	if env.get("MASTER_ADDR") != "" {
		return env.host("MASTER_ADDR")
	}
	host, err := firstHost(env.text("SLURM_STEP_NODELIST"))
	if err != nil {
		env.fail("SLURM_STEP_NODELIST", "%v: set MASTER_ADDR to rank 0's host", err)
	}
	return host
}

func slurmPort(env *environ) int {
	if env.get("MASTER_PORT") != "" {
		return env.port("MASTER_PORT")
	}
	ports, err := netif.ParsePortRange(env.network().PortRange)
	env.err = cmp.Or(env.err, err)
	if ports == (netif.PortRange{}) {
		ports = slurmPorts
	}
	// Neighbouring jobs, and the steps of one job, get different ports.
	n := 101*env.number("SLURM_JOB_ID", 0, 1<<32-1) + env.number("SLURM_STEP_ID", 0, 1<<32-1)
	return int(ports.First) + n%(int(ports.Last-ports.First)+1)
}

var (
	// A host list's first entry is names and bracketed ranges, up to a comma.
	firstEntry = regexp.MustCompile(`^((?:[^][,\s]|\[\d+(?:[-,][^]]*)?\])+)(?:,|$)`)
	hostRange  = regexp.MustCompile(`\[(\d+)[^]]*\]`)
)

// firstHost returns the first name of a host list such as "r[1-2]n[01-04,7],login".
func firstHost(list string) (string, error) {
	match := firstEntry.FindStringSubmatch(list)
	if match == nil {
		return "", errors.New("not a host list")
	}
	return hostRange.ReplaceAllString(match[1], "$1"), nil
}
