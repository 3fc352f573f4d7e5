package launch

import (
	"fmt"
	"strconv"
	"strings"
)

// A numbering is the variables by which one launcher numbers its processes.
type numbering struct {
	rank, size string   // either may be missing
	id         []string // together, they name one launch
}

// numberings has the launchers that weft knows of, whether it can talk to them
// or not, inner ones first.
var numberings = []numbering{
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", []string{"PMIX_NAMESPACE"}},
	{"HOROVOD_RANK", "HOROVOD_SIZE", nil},
	{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", nil},                      // MVAPICH
	{"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", []string{"PMIX_NAMESPACE"}}, // LSF's jsrun
	{"FLUX_TASK_RANK", "FLUX_JOB_SIZE", []string{"FLUX_JOB_ID"}},
	{"PALS_RANKID", "PMI_SIZE", []string{"PALS_APID"}}, // HPE Cray's mpiexec
	{"PMI_RANK", "PMI_SIZE", []string{"PMI_JOBID"}},
	{"PMIX_RANK", "", nil},
	{"ALPS_APP_PE", "", nil},      // Cray's aprun
	{"MP_CHILD", "MP_PROCS", nil}, // IBM's poe
	{"PET_NODE_RANK", "PET_NNODES", nil},
	{"SM_CURRENT_HOST_RANK", "SM_HOST_COUNT", []string{"TRAINING_JOB_NAME"}}, // SageMaker
	{"", "SM_HOSTS", nil},
	{"AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES", nil},
	{"LOCAL_RANK", "LOCAL_WORLD_SIZE", nil},
	{"NODE_RANK", "", nil},
	{"GROUP_RANK", "GROUP_WORLD_SIZE", nil},
	{"PBS_VNODENUM", "", nil},
	{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}

// zeroWhenAlone are the rank variables that a batch script, or a single process by
// custom, has too.
var zeroWhenAlone = map[string]bool{"SLURM_PROCID": true, "PBS_VNODENUM": true, "LOCAL_RANK": true, "NODE_RANK": true, "GROUP_RANK": true}

// checkAlone refuses a job of one rank if a launcher has started this process as
// one of several.
func (e *environ) checkAlone() {
	refuse := func(name string) {
		e.fail(name, "weft cannot find the other ranks through this launcher: set RANK, WORLD_SIZE, MASTER_ADDR "+
			"and MASTER_PORT in each process, or RANK=0 and WORLD_SIZE=1 to run it alone")
	}
	var first string // a variable that says rank 0, perhaps of many
	var alone bool
	for _, n := range numberings {
		size := e.get(n.size)
		if e.count(n.size) > 1 || strings.ContainsAny(size, ",:") { // a list of hosts, or a range
			refuse(n.size)
		}
		if e.count(n.rank) > 0 {
			refuse(n.rank)
		}
		if e.get(n.rank) != "" && !zeroWhenAlone[n.rank] {
			first = n.rank
		}
		alone = alone || size == "1"
	}
	if first != "" && !alone {
		refuse(first)
	}
}

// count reads a number of another launcher's, or 0 if it is none.
func (e *environ) count(name string) int {
	n, _ := strconv.Atoi(e.get(name))
	return n
}

// allocations name a scheduler's job. The parts of a heterogeneous Slurm job each
// have an id, so the first part's comes before that.
var allocations = []string{"SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"}

// jobID returns the narrowest name that all the job's ranks must have in common.
func (e *environ) jobID(job Job) string {
	// torchrun's agents may come from several allocations. Without --rdzv-id, it
	// calls every run "none", and only its store tells them apart.
	const run = "TORCHELASTIC_RUN_ID"
	if _, viaAgent := job.Store.(tcpStore); viaAgent || e.get(run) != "" && e.get(run) != "none" {
		return e.describe(run)
	}
	// A launch counts only if it started every rank, which one srun for each host does not.
	for _, n := range numberings {
		if id := e.describe(n.id...); id != "" && e.get(n.rank) != "" && e.count(n.size) == job.Size {
			return id
		}
	}
	for _, name := range allocations {
		if id := e.describe(name); id != "" {
			return id
		}
	}
	return ""
}

func (e *environ) describe(names ...string) string {
	var set []string
	for _, name := range names {
		if value := e.get(name); value != "" {
			set = append(set, fmt.Sprintf("%s=%.200s", name, value))
		}
	}
	return strings.Join(set, " ")
}
