package launch

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/weftccl/weft/transport"
)

func envOf(text string) func(string) string {
	vars := map[string]string{"WEFT_NCCL_FILES": "0"}
	for field := range strings.FieldsSeq(text) {
		name, value, _ := strings.Cut(field, "=")
		vars[name] = value
	}
	return func(name string) string { return vars[name] }
}

const (
	master = " MASTER_ADDR=head MASTER_PORT=29500 "
	srun   = " SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_NODELIST=n[01-04,7] SLURM_JOB_ID=10 SLURM_STEP_ID=2 "
	mpirun = " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
	hydra  = " PMI_FD=6 PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 "
)

func TestDetect(t *testing.T) {
	for _, tc := range [][2]string{
		{"", "0/1  <nil>"},
		{"RANK= WORLD_SIZE=", "0/1  <nil>"},
		{"RANK=0 WORLD_SIZE=1", "0/1  <nil>"},
		{"RANK=1 WORLD_SIZE=2 LOCAL_RANK=-1" + master, "1/2 head:29500 <nil>"},
		{"RANK=1 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=1", "1/2 [::1]:1 <nil>"},
		{"RANK=1 WORLD_SIZE=2 MASTER_ADDR=[::1] MASTER_PORT=1", "1/2 [::1]:1 <nil>"},
		{"RANK=1 WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=False" + master, "1/2 head:29500 <nil>"},
		{"RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 TORCHELASTIC_USE_AGENT_STORE=True" + master + srun + mpirun,
			"1/2 head:29500 launch.tcpStore"},
		{`RANK="1" WORLD_SIZE='2' MASTER_ADDR="head" MASTER_PORT="9" TORCHELASTIC_USE_AGENT_STORE=1`, "1/2 head:9 launch.tcpStore"},
		{`RANK="" WORLD_SIZE=''`, "0/1  <nil>"},
		{srun + `WEFT_PORT_RANGE="40000-40099"`, "5/8 n01:40012 <nil>"},
		{mpirun + srun, "3/4  *launch.onceStore"},
		{mpirun + master, "3/4 head:29500 <nil>"},
		{hydra + srun, "1/2  *launch.onceStore"},
		{"PMI_FD=6 PMI_RANK=0 PMI_SIZE=1", "0/1  <nil>"},
		{srun, "5/8 n01:21012 <nil>"},
		{srun + "WORLD_SIZE=8" + master, "5/8 head:29500 <nil>"},
		{srun + "MASTER_PORT=7", "5/8 n01:7 <nil>"},
		{srun + "WEFT_PORT_RANGE=40000-40099", "5/8 n01:40012 <nil>"},
		{"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=1", "0/1  <nil>"},
		{"PBS_JOBID=1 PBS_VNODENUM=0 LSB_JOBID=2 LSB_DJOB_NUMPROC=8 LOCAL_RANK=0 NODE_RANK=0", "0/1  <nil>"},
		{`LOCAL_RANK=-1 SM_HOSTS=["algo-1"] SM_HOST_COUNT=1 SM_CURRENT_HOST_RANK=0`, "0/1  <nil>"},
		{"PALS_RANKID=0 PMIX_RANK=0 PMI_RANK=0 PMI_SIZE=1", "0/1  <nil>"},
		{"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", "0/1  <nil>"},
		{srun + "PMIX_RANK=5 PALS_RANKID=5 PMI_RANK=5 PMI_SIZE=8", "5/8 n01:21012 <nil>"},
		{"RANK=0 WORLD_SIZE=1 PALS_RANKID=3" + srun, "0/1  <nil>"},
		{"RANK=3 WORLD_SIZE=4 PALS_RANKID=3" + master, "3/4 head:29500 <nil>"},
		{"PET_NODE_RANK=2 PET_NNODES=3 PET_MASTER_ADDR=j-0.j PET_MASTER_PORT=9 JOB_COMPLETION_INDEX=2", "2/3 j-0.j:9 <nil>"},
		{"JOB_COMPLETION_INDEX=2 WORLD_SIZE=4" + master, "2/4 head:29500 <nil>"},
	} {
		job, err := Detect(envOf(tc[0]))
		got := fmt.Sprintf("%d/%d %s %T", job.Rank, job.Size, job.Addr, job.Store)
		if err != nil || got != tc[1] {
			t.Errorf("%s:\n got %s, %v\nwant %s", tc[0], got, err, tc[1])
		}
	}
}

func TestDetectErrors(t *testing.T) {
	for _, tc := range [][2]string{
		{"RANK=1", `RANK="1": WORLD_SIZE is not set`},
		{"WORLD_SIZE=2" + master, `WORLD_SIZE="2": RANK is not set`},
		{"MASTER_PORT=5", `MASTER_PORT="5": RANK is not set`},
		{"RANK=1 WORLD_SIZE=2", `MASTER_ADDR is not set`},
		{"RANK=1 WORLD_SIZE=2 MASTER_ADDR=a", `MASTER_PORT is not set`},
		{"RANK=one WORLD_SIZE=2" + master, `RANK="one"`},
		{"RANK=-1 WORLD_SIZE=2" + master, `RANK="-1"`},
		{"RANK=2 WORLD_SIZE=2" + master, `RANK="2": want a rank below WORLD_SIZE="2"`},
		{"RANK=0 WORLD_SIZE=0" + master, `WORLD_SIZE="0"`},
		{"RANK=0 WORLD_SIZE=99999999999" + master, `WORLD_SIZE="99999999999"`},
		{"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", `MASTER_PORT="70000"`},
		{"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a:80 MASTER_PORT=80", `MASTER_ADDR="a:80"`},
		{mpirun + "WORLD_SIZE=2", `WORLD_SIZE="2": the launcher says OMPI_COMM_WORLD_SIZE="4"`},
		{hydra + "PMI_FD=x", `PMI_FD="x"`},
		{"PMI_PORT=h:1 PMI_ID=0", "-pmi-port"},
		{srun + "SLURM_STEP_NODELIST=n[", `SLURM_STEP_NODELIST="n["`},
		{srun + "WEFT_PORT_RANGE=9-1", `WEFT_PORT_RANGE="9-1"`},
		{"PET_NODE_RANK=0 PET_NNODES=1:4", `PET_NNODES="1:4"`},
		{"JOB_COMPLETION_INDEX=1", "WORLD_SIZE is not set"},
	} {
		_, err := Detect(envOf(tc[0]))
		if _, ok := errors.AsType[*transport.SettingError](err); !ok || !strings.Contains(err.Error(), tc[1]) {
			t.Errorf("%s:\n got %v\nwant %s", tc[0], err, tc[1])
		}
	}
}

func TestOtherLaunchersAreNoJobOfOne(t *testing.T) {
	const shell = " SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
	for _, variables := range []string{
		"PMI_SIZE=4 PMI_RANK=0", "PMI_RANK=2", "PMI_RANK=0", "PMIX_RANK=0", "PALS_RANKID=0", "ALPS_APP_PE=7",
		"FLUX_JOB_SIZE=2 FLUX_TASK_RANK=0", "JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_RANK=0", "MP_PROCS=2",
		"MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=1", "HOROVOD_SIZE=2 HOROVOD_RANK=0" + shell, "PMIX_RANK=1" + shell,
		`SM_HOSTS=["algo-1","algo-2"]`, "SM_HOST_COUNT=2", "AWS_BATCH_JOB_NUM_NODES=2", "PET_NNODES=1:4",
		"OMPI_COMM_WORLD_SIZE=2", "SLURM_PROCID=3 SLURM_NTASKS=4", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=2 LOCAL_RANK=0", "NODE_RANK=1",
	} {
		_, err := Detect(envOf(variables))
		bad, ok := errors.AsType[*transport.SettingError](err)
		if !ok || !strings.HasPrefix(variables, bad.Name+"=") || !strings.Contains(err.Error(), "set RANK, WORLD_SIZE, MASTER_ADDR") {
			t.Errorf("%s: got %v, want an error that quotes the first and says what to set", variables, err)
		}
	}
}

func TestJobID(t *testing.T) {
	const byHand = "RANK=5 WORLD_SIZE=8" + master
	for _, tc := range [][2]string{
		{byHand, ""},
		{srun, "SLURM_JOB_ID=10 SLURM_STEP_ID=2"},
		{byHand + srun, "SLURM_JOB_ID=10 SLURM_STEP_ID=2"},
		{byHand + srun + "SLURM_STEP_NUM_TASKS=4", "SLURM_JOB_ID=10"}, // one step on each host
		{byHand + "SLURM_JOB_ID=11 SLURM_JOB_ID_HET_GROUP_0=10", "SLURM_JOB_ID_HET_GROUP_0=10"},
		{byHand + srun + "TORCHELASTIC_RUN_ID=x", "TORCHELASTIC_RUN_ID=x"},
		{byHand + "SLURM_JOB_ID=10 TORCHELASTIC_RUN_ID=none", "SLURM_JOB_ID=10"},
		{byHand + "SLURM_JOB_ID=10 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True", "TORCHELASTIC_RUN_ID=none"},
		{mpirun + srun + master + "PMIX_NAMESPACE=prterun-a-1@1", "PMIX_NAMESPACE=prterun-a-1@1"},
		{byHand + mpirun + "PMIX_NAMESPACE=1 PBS_JOBID=3.head", "PBS_JOBID=3.head"},
		{hydra + srun + "PMI_JOBID=10.2", "PMI_JOBID=10.2"},
		{byHand + "PALS_RANKID=5 PMI_SIZE=8 PALS_APID=a", "PALS_APID=a"},
		{byHand + "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 FLUX_JOB_ID=f", ""},
	} {
		if job, err := Detect(envOf(tc[0])); job.ID != tc[1] || err != nil {
			t.Errorf("%s:\n got %q, %v\nwant %q", tc[0], job.ID, err, tc[1])
		}
	}
}

func TestFirstHost(t *testing.T) {
	for list, want := range map[string]string{
		"a": "a", "a,b[1-2]": "a", "n[007-010]": "n007", "n[3,5-6],m": "n3", "r[1-2]n[04,07]-ib": "r1n04-ib",
		"": "", ",a": "", "n[]": "", "n[a]": "", "n[1": "", "n]": "",
	} {
		if got, err := firstHost(list); got != want || (err != nil) != (want == "") {
			t.Errorf("firstHost(%q) = %q, %v; want %q", list, got, err, want)
		}
	}
}

func FuzzDetect(f *testing.F) {
	for _, seed := range []string{srun, hydra, mpirun, "RANK=0 WORLD_SIZE=2" + master} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		job, err := Detect(envOf(text))
		if err == nil && (job.Rank < 0 || job.Rank >= job.Size || job.Size > 1 && job.Addr == "" && job.Store == nil) {
			t.Errorf("accepted %+v", job)
		}
	})
}
