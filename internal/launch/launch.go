// Package launch finds a process's place in its job from what the launcher
// put in the environment.
package launch

import (
	"context"
	"strings"
)

// Job is a process's place in its job. With more than one rank it has an Addr,
// a Store or both.
type Job struct {
	Rank, Size int

	// Addr is host:port for rank 0 to listen on. Beside a Store it is the
	// store's address, and only shows which network the job is on.
	Addr  string
	Store Store
}

// Store carries values from rank 0 to the others. A Store that is an io.Closer
// is closed when start-up ends, and can then be used again.
type Store interface {
	Set(ctx context.Context, key string, value []byte) error
	// Get waits for the key. The value may be that of an earlier start-up.
	Get(ctx context.Context, key string) ([]byte, error)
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
	{"PET_NODE_RANK", fromKubeflowTrainer},
	{"JOB_COMPLETION_INDEX", fromIndexedJob},
	{"WORLD_SIZE", fromRank},
	{"MASTER_ADDR", fromRank},
	{"MASTER_PORT", fromRank},
}

// Detect reads the launcher's variables. With none of them, the job is one
// rank. It does no I/O. Its error is a *transport.SettingError.
func Detect(getenv func(string) string) (Job, error) {
	for _, l := range launchers {
		if getenv(l.marker) == "" {
			continue
		}
		env := &environ{get: getenv, marker: l.marker}
		job := l.detect(env)
		if env.err != nil {
			return Job{}, env.err
		}
		if job.Size == 1 {
			job.Store = nil
		}
		return job, nil
	}
	return Job{Size: 1}, nil
}

func fromRank(env *environ) Job {
	job := env.place("RANK", "WORLD_SIZE")
	job.Addr = env.master(job, "MASTER_ADDR", "MASTER_PORT")
	if strings.EqualFold(env.get("TORCHELASTIC_USE_AGENT_STORE"), "true") {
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

// fromKubeflowTrainer serves a program that stands where torchrun would: one rank a pod.
func fromKubeflowTrainer(env *environ) Job {
	job := env.place("PET_NODE_RANK", "PET_NNODES")
	job.Addr = env.master(job, "PET_MASTER_ADDR", "PET_MASTER_PORT")
	return job
}

func fromIndexedJob(env *environ) Job {
	job := env.place("JOB_COMPLETION_INDEX", "WORLD_SIZE")
	job.Addr = env.master(job, "MASTER_ADDR", "MASTER_PORT")
	return job
}

// meet has the ranks of an MPI launcher meet through it, unless the user gave an address.
func (e *environ) meet(job Job, share broadcast) Job {
	if e.get("MASTER_ADDR") != "" && e.get("MASTER_PORT") != "" {
		job.Addr = e.master(job, "MASTER_ADDR", "MASTER_PORT")
	} else {
		job.Store = &onceStore{once: &processOnce, rank: job.Rank, share: share, getenv: e.get}
	}
	return job
}
