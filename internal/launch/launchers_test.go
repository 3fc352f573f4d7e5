//go:build linux

package launch_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftccl/weft"
	"github.com/weftccl/weft/internal/testing/netns"
	"github.com/weftccl/weft/internal/testing/testenv"
	"github.com/weftccl/weft/internal/testing/testrank"
)

// joins is how often each rank joins, reduces and closes.
const joins = 3

func TestMain(m *testing.M) { testrank.Main(m, testrank.Roles{"rank": playRank}) }

func playRank() error {
	host, _ := os.Hostname()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for join := range joins {
		cfg, err := weft.ConfigFromEnv()
		if err != nil {
			return err
		}
		// Rank 0 is late once, so that the others find an old address or none.
		if cfg.Rank == 0 && join == 1 {
			time.Sleep(100 * time.Millisecond)
		}
		comm, err := weft.Join(ctx, cfg)
		if err != nil {
			return err
		}
		sum := []int64{1 << cfg.Rank}
		if err := weft.AllReduce(ctx, comm, sum, sum, weft.Sum); err != nil {
			return err
		}
		// With CRASH_ONCE, the last rank dies in the first attempt.
		if mark := os.Getenv("CRASH_ONCE"); mark != "" && cfg.Rank == cfg.Size-1 && os.Mkdir(mark, 0o700) == nil {
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		// The barrier makes every rank notice that death.
		if err := cmp.Or(comm.Barrier(ctx), comm.Close()); err != nil {
			return err
		}
		if join == joins-1 {
			fmt.Printf("done: rank %d of %d on %s, sum %d\n", cfg.Rank, cfg.Size, host, sum[0])
		}
	}
	return nil
}

// tool finds a program of one of the conda environments that .ci/run makes.
func tool(t *testing.T, env, name string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("starts a real launcher")
	}
	if env == "" {
		return testenv.Program(t, name)
	}
	home, _ := os.UserHomeDir()
	return testenv.Program(t, filepath.Join(cmp.Or(os.Getenv("WEFT_TOOLS"), home+"/.cache/weft"), env, "bin", name))
}

// rankArgs are a launcher's flags, followed by the command of a rank that has no
// token, and the given home.
func rankArgs(t *testing.T, home, format string, args ...any) []string {
	t.Helper()
	return append(strings.Fields(fmt.Sprintf(format, args...)), testrank.Argv(t, "rank", "WEFT_TOKEN=", "HOME="+home, "TMPDIR="+noHome)...)
}

// noHome leaves a job only the launcher's store for its secret.
const noHome = "/dev/null"

// expectJob runs the launchers to their end, and checks that rank r ran on hosts[r].
func expectJob(t *testing.T, hosts []string, launchers ...*netns.Cmd) {
	t.Helper()
	outputs := make([]bytes.Buffer, len(launchers))
	for i, cmd := range launchers {
		cmd.Stdout, cmd.Stderr = &outputs[i], &outputs[i]
		cmd.WaitDelay = 5 * time.Second
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		// torchrun sits on a SIGTERM for minutes while it waits for another agent.
		defer time.AfterFunc(time.Minute, func() { _ = cmd.Process.Signal(syscall.SIGTERM) }).Stop()
		defer time.AfterFunc(time.Minute+5*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
	}
	var output string
	for i, cmd := range launchers {
		if err := cmd.Wait(); err != nil {
			t.Errorf("%s: %v", cmd, err)
		}
		output += outputs[i].String()
	}
	var want []string
	for rank, host := range hosts {
		want = append(want, fmt.Sprintf("done: rank %d of %d on %s, sum %d", rank, len(hosts), host, 1<<len(hosts)-1))
	}
	got := slices.Sorted(slices.Values(regexp.MustCompile(`done: [^,]*, sum \d+`).FindAllString(output, -1)))
	if !slices.Equal(got, want) || t.Failed() {
		t.Errorf("got %q, want %q; the output was:\n%s", got, want, output)
	}
}

func here(ranks int) []string {
	host, _ := os.Hostname()
	return slices.Repeat([]string{host}, ranks)
}

func onLoopback(program string, args []string, env ...string) *netns.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = slices.Concat(os.Environ(), []string{"WEFT_SOCKET_IFNAME=lo"}, env)
	return &netns.Cmd{Cmd: cmd}
}

// cluster is two hosts, each with its own name and temporary folder.
type cluster struct {
	*netns.Net
	dir   string
	addrs [2]string
}

var twoByTwo = []string{"host0", "host0", "host1", "host1"}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	// Not t.TempDir, whose long names overflow the launchers' socket paths.
	dir, err := os.MkdirTemp("", "launch")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	c := &cluster{Net: netns.New(t, 2), dir: dir}
	c.Rail("eth0")
	for i, host := range c.Hosts {
		c.addrs[i] = host.Addr("eth0")
		host.Run("mkdir", filepath.Join(dir, host.Name))
	}
	return c
}

// tmpdir gives a host its own temporary folder.
func (c *cluster) tmpdir(host int) string {
	return "TMPDIR=" + filepath.Join(c.dir, c.Hosts[host].Name)
}

func (c *cluster) command(host int, program string, args []string, env ...string) *netns.Cmd {
	cmd := c.Hosts[host].Exec(append([]string{program}, args...)...)
	cmd.Env = append(append(cmd.Env, env...), c.tmpdir(host))
	return cmd
}

// remoteShell writes a stand-in for ssh that runs its command on the second host.
func (c *cluster) remoteShell(t *testing.T) string {
	t.Helper()
	return c.write(t, "remote", c.Hosts[1].RemoteShell(c.tmpdir(1)))
}

func (c *cluster) write(t *testing.T, name, text string) string {
	t.Helper()
	// By another process: a descriptor of ours could leak into a fork, and make the file busy.
	path := filepath.Join(c.dir, name)
	cmd := exec.Command("install", "-m", "700", "/dev/stdin", path)
	cmd.Stdin = strings.NewReader(text)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return path
}

func TestTorchrunRestart(t *testing.T) {
	torchrun := tool(t, "torch", "torchrun")
	mark := filepath.Join(t.TempDir(), "crashed")
	args := rankArgs(t, noHome, "--nproc-per-node 3 --master-addr 127.0.0.1 --master-port %d --max-restarts 1 --no-python", testrank.Port(t))
	expectJob(t, here(3), onLoopback(torchrun, args, "CRASH_ONCE="+mark))
	if _, err := os.Stat(mark); err != nil {
		t.Errorf("no rank crashed: %v", err)
	}
}

func TestTorchrunOnTwoHosts(t *testing.T) {
	torchrun, c := tool(t, "torch", "torchrun"), newCluster(t)
	var agents []*netns.Cmd
	for i := range c.Hosts {
		args := rankArgs(t, noHome, "--nnodes 2 --node-rank %d --nproc-per-node 2 --master-addr %s --max-restarts 2 --no-python", i, c.addrs[0])
		agents = append(agents, c.command(i, torchrun, args, "CRASH_ONCE="+filepath.Join(c.dir, "crashed")))
	}
	expectJob(t, twoByTwo, agents...)
}

func TestHydra(t *testing.T) {
	expectJob(t, here(3), onLoopback(tool(t, "mpich", "mpiexec"), rankArgs(t, noHome, "-launcher fork -hosts 127.0.0.1 -iface lo -n 3")))
}

func TestHydraOnTwoHosts(t *testing.T) {
	mpiexec, c := tool(t, "mpich", "mpiexec"), newCluster(t)
	args := rankArgs(t, noHome, "-launcher rsh -launcher-exec %s -iface eth0 -hosts host0,host1 -ppn 2 -n 4", c.remoteShell(t))
	expectJob(t, twoByTwo, c.command(0, mpiexec, args))
}

func TestIntelMPI(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("Intel MPI is for x86")
	}
	expectJob(t, here(3), onLoopback(tool(t, "intelmpi", "mpiexec.hydra"), rankArgs(t, noHome, "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -iface lo -n 3")))
}

func TestOpenMPI(t *testing.T) {
	for version, env := range map[int]string{4: "", 5: "openmpi"} {
		t.Run(strconv.Itoa(version), func(t *testing.T) {
			// Two ranks are each bound to one core.
			expectJob(t, here(2), onLoopback(tool(t, env, "mpirun"), rankArgs(t, noHome, "--allow-run-as-root --oversubscribe -n 2")))
		})
		t.Run(strconv.Itoa(version)+" on two hosts", func(t *testing.T) {
			mpirun, c := tool(t, env, "mpirun"), newCluster(t)
			agent := map[int]string{4: "--mca plm_rsh_agent", 5: "--prtemca plm_ssh_agent"}[version]
			args := rankArgs(t, noHome, "--allow-run-as-root %s %s --host host0:2,%s:2 --bind-to none -n 4", agent, c.remoteShell(t), c.addrs[1])
			expectJob(t, twoByTwo, c.command(0, mpirun, args))
		})
	}
}

const slurmConf = `ClusterName=test
SlurmctldHost=host0(ADDR0)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/linear
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
StateSaveLocation=DIR
SlurmctldPidFile=DIR/ctld.pid
SlurmdPidFile=DIR/%n.pid
SlurmdSpoolDir=DIR/spool-%n
NodeName=ADDR0 NodeHostname=host0 NodeAddr=ADDR0 CPUs=2
NodeName=ADDR1 NodeHostname=host1 NodeAddr=ADDR1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
`

// The nodes are named by their addresses, since the hosts have no name service.
func TestSlurmOnTwoHosts(t *testing.T) {
	srun, c := tool(t, "", "srun"), newCluster(t)
	conf := "SLURM_CONF=" + c.write(t, "slurm.conf", strings.NewReplacer("ADDR0", c.addrs[0], "ADDR1", c.addrs[1], "DIR", c.dir).Replace(slurmConf))
	c.write(t, "cgroup.conf", "CgroupPlugin=cgroup/v1\n") // unused, but slurmd cannot detect it in a namespace
	for i, name := range []string{"slurmctld", "slurmd", "slurmd"} {
		daemon := c.command(i/2, tool(t, "", name), []string{"-D"}, conf)
		var log bytes.Buffer
		daemon.Stdout, daemon.Stderr = &log, &log
		daemon.WaitDelay = time.Second
		if err := daemon.Start(); err != nil {
			t.Fatal(err)
		}
		defer func() {
			_, _ = daemon.Process.Kill(), daemon.Wait()
			if t.Failed() {
				t.Logf("%s:\n%s", name, &log)
			}
		}()
	}
	for _, mpi := range []string{"none", "pmi2"} {
		expectJob(t, twoByTwo, c.command(0, srun, rankArgs(t, c.dir, "--mpi=%s -N 2 --ntasks-per-node 2", mpi), conf))
	}
}

// No Kubernetes runs here: these are the variables that its documentation promises.
func TestPods(t *testing.T) {
	for name, variables := range map[string]string{
		"indexed Job":      "JOB_COMPLETION_INDEX=%d WORLD_SIZE=2 MASTER_ADDR=%s MASTER_PORT=29500",
		"Kubeflow Trainer": "PET_NODE_RANK=%d PET_NNODES=2 PET_MASTER_ADDR=%s PET_MASTER_PORT=29500",
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			var pods []*netns.Cmd
			for i := range c.Hosts {
				pods = append(pods, c.command(i, "env", rankArgs(t, c.dir, variables, i, c.addrs[0])))
			}
			expectJob(t, []string{"host0", "host1"}, pods...)
		})
	}
}
