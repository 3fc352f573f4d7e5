// Package launch finds a process's place in its job from what the launcher
// put in the environment, and the secret of a job that is given none.
package launch

import (
	"slices"

	"github.com/weftccl/weft/internal/control"
	"github.com/weftccl/weft/internal/host/settings"
)

// Job is a process's place in its job. With more than one rank it has an Addr,
// a Store or both.
type Job struct {
	Rank, Size int

	// Addr is host:port for rank 0 to listen on. Beside a Store it is the
	// store's address, and only shows which network the job is on.
	Addr  string
	Store control.Store // if an io.Closer, it can be used again after Close

	// ID is what the launcher calls this job, or empty if it gives no name that all
	// ranks share.
	ID string
}

// launchers are tried in order. They nest (srun or a pod starts mpirun or
// torchrun), and the innermost one is the one that numbers this process.
var launchers = []struct {
	marker string
	detect func(*environ) Job
}{
	{"RANK", fromRank},
	{"OMPI_COMM_WORLD_RANK", fromOpenMPI},
	{"PMI_FD", fromPMI},
	{"PMI_PORT", fromPMIPort},
	{"SLURM_STEP_NUM_TASKS", fromSlurm}, // a batch script has SLURM_PROCID too, but is no step
	{"PET_NODE_RANK", byAddress("PET_NODE_RANK", "PET_NNODES", "PET_MASTER_ADDR", "PET_MASTER_PORT")}, // Kubeflow Trainer, one rank a pod
	{"JOB_COMPLETION_INDEX", byAddress("JOB_COMPLETION_INDEX", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")},
	{"WORLD_SIZE", fromRank},
	{"MASTER_ADDR", fromRank},
	{"MASTER_PORT", fromRank},
}

// Detect reads the launcher's variables. With none of them, the job is one
// rank. Its error is a *transport.SettingError.
func Detect(getenv func(string) string) (Job, error) {
	env := &environ{getenv: getenv}
	job := Job{Size: 1}
	for _, l := range launchers {
		if env.get(l.marker) != "" {
			env.marker = l.marker
			job = l.detect(env)
			break
		}
	}
	if job.Size > 1 {
		job.ID = env.jobID(job)
	} else {
		job.Store = nil
		if !slices.Contains(innermost, env.marker) {
			env.checkAlone()
		}
	}
	if env.err != nil {
		return Job{}, env.err
	}
	return job, nil
}

// innermost are the markers whose word is taken, whatever other launchers say. The
// rest may be those of a pod or a shell in which another launcher runs.
var innermost = []string{"RANK", "OMPI_COMM_WORLD_RANK", "PMI_FD"}

// byAddress serves launchers that give the rank, the size and rank 0's address. A
// job of one rank may leave out the address.
func byAddress(rank, size, host, port string) func(*environ) Job {
	return func(env *environ) Job {
		job := env.place(rank, size)
		if job.Size > 1 || env.get(host) != "" && env.get(port) != "" {
			job.Addr = hostPort(env.host(host), env.port(port))
		}
		return job
	}
}

func fromRank(env *environ) Job {
	job := byAddress("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")(env)
	if on, _ := settings.ParseSwitch(env.get("TORCHELASTIC_USE_AGENT_STORE")); on {
		job.Store = tcpStore{job.Addr}
	}
	return job
}

func fromOpenMPI(env *environ) Job {
	job := env.place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
	return env.meet(job, pmixBroadcast(env.get, job.Rank))
}

func fromPMI(env *environ) Job {
	job := env.place("PMI_RANK", "PMI_SIZE")
	return env.meet(job, pmiBroadcast(env.number("PMI_FD", 0, 1<<30), job.Rank))
}

func fromPMIPort(env *environ) Job {
	env.fail("PMI_PORT", "weft speaks PMI only over PMI_FD: start mpiexec without -pmi-port")
	return Job{}
}

// meet has the ranks of an MPI launcher meet through it, unless the user gave an address.
func (e *environ) meet(job Job, share broadcast) Job {
	if e.get("MASTER_ADDR") != "" && e.get("MASTER_PORT") != "" {
		job.Addr = hostPort(e.host("MASTER_ADDR"), e.port("MASTER_PORT"))
	} else {
		job.Store = &onceStore{once: &processOnce, rank: job.Rank, share: share, network: e.network()}
	}
	return job
}
