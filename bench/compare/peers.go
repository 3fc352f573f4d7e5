package main

import (
	"cmp"
	"context"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/weftccl/weft/internal/base/human"
)

//go:embed peers/mpi_bench.c peers/gloo_bench.py
var peerSources embed.FS

var peerNames = []string{"intelmpi", "openmpi4", "openmpi5", "mpich", "gloo"}

// peer is an installed library, with its benchmark ready to run.
type peer struct {
	name, version     string
	launcher, program string
}

// findPeers builds the benchmark for each peer that is wanted and installed.
func (r *runner) findPeers(ctx context.Context) error {
	sources, _ := fs.Sub(peerSources, "peers")
	if err := os.CopyFS(r.dir, sources); err != nil {
		return err
	}
	home, _ := os.UserHomeDir()
	tools := cmp.Or(os.Getenv("WEFT_TOOLS"), filepath.Join(home, ".cache", "weft"))
	// The system's own come by the PATH.
	for _, bin := range []string{"", tools + "/openmpi/bin/", tools + "/mpich/bin/"} {
		if err := r.addMPI(ctx, bin); err != nil {
			return err
		}
	}
	if err := r.addIntelMPI(ctx, tools); err != nil {
		return err
	}
	for _, python := range []string{tools + "/torch/bin/python", "python3"} {
		if !r.wants("gloo") {
			break
		}
		version, err := exec.CommandContext(ctx, python, "-c", "import importlib.metadata as m; print(m.version('torch'))").Output()
		if err == nil {
			r.found = append(r.found, peer{"gloo", "Gloo of PyTorch " + strings.TrimSpace(string(version)), python, filepath.Join(r.dir, "gloo_bench.py")})
		}
	}
	for _, name := range peerNames {
		if !r.wants(name) {
			continue
		}
		if len(r.peers) > 0 {
			return fmt.Errorf("--peers %s: not on the PATH or under %s; .ci/run installs it", name, tools)
		}
		fmt.Fprintf(r.log, "%s is not installed, and is left out\n", name)
	}
	if len(r.found) == 0 {
		return fmt.Errorf("no peer is on the PATH or under %s: install Open MPI (Debian's openmpi-bin and libopenmpi-dev), or run .ci/run", tools)
	}
	return nil
}

// wants reports whether a peer is asked for and not yet found.
func (r *runner) wants(name string) bool {
	return slices.Contains(either(r.peers, peerNames), name) &&
		!slices.ContainsFunc(r.found, func(p peer) bool { return p.name == name })
}

func (r *runner) addMPI(ctx context.Context, bin string) error {
	banner, _ := exec.CommandContext(ctx, bin+"mpirun", "--version").Output() // no banner, no peer
	p := peer{launcher: bin + "mpirun"}
	if m := regexp.MustCompile(`\(Open MPI\) ((\d+)\S*)`).FindSubmatch(banner); m != nil {
		p.name, p.version = "openmpi"+string(m[2]), "Open MPI "+string(m[1])
	} else if m := regexp.MustCompile(`(?s)HYDRA.*?Version:\s+(\S+)`).FindSubmatch(banner); m != nil {
		p.name, p.version = "mpich", "MPICH "+string(m[1])
	}
	if _, err := exec.LookPath(bin + "mpicc"); err != nil || !r.wants(p.name) {
		return nil
	}
	compiler := []string{"env", "OMPI_CC=cc", "MPICH_CC=cc", bin + "mpicc"} // conda's wrappers name conda's compiler
	if bin == "" {
		return r.compile(ctx, p, compiler)
	}
	return r.compile(ctx, p, compiler, "-Wl,-rpath,"+bin+"../lib")
}

// addIntelMPI uses MPICH's headers: Intel's runtime has none, and the same ABI.
func (r *runner) addIntelMPI(ctx context.Context, tools string) error {
	p := peer{name: "intelmpi", launcher: tools + "/intelmpi/bin/mpiexec.hydra"}
	banner, _ := exec.CommandContext(ctx, p.launcher, "--version").Output() // no banner, no peer
	m := regexp.MustCompile(`Version (\S+)`).FindSubmatch(banner)
	if m == nil || !r.wants(p.name) {
		return nil
	}
	p.version = "Intel MPI " + string(m[1])
	lib := tools + "/intelmpi/lib"
	const bfloat16 = "-DBFLOAT16=0x4c000247" // Intel's MPIX_C_BF16, which MPICH numbers otherwise
	return r.compile(ctx, p, []string{"cc", "-I" + tools + "/mpich/include", bfloat16}, lib+"/libmpi.so.12", "-Wl,-rpath,"+lib)
}

func (r *runner) compile(ctx context.Context, p peer, compiler []string, linkFlags ...string) error {
	p.program = filepath.Join(r.dir, p.name)
	r.found = append(r.found, p)
	return build(ctx, slices.Concat(compiler, []string{"-O2", "-o", p.program, filepath.Join(r.dir, "mpi_bench.c")}, linkFlags)...)
}

// Without these, the peers fault in a scratch buffer on every large call.
var keepHeap = []string{"MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=4294967296"}

// settings lists the ways to run the peer that win in some cell.
func (p peer) settings(t *table) []contender {
	switch {
	case p.name == "intelmpi":
		return p.intelMPI(t)
	case p.name == "mpich":
		return p.mpich(t)
	case t.Type == "bfloat16": // Open MPI has no such type, nor has Gloo's program
		return nil
	case p.name == "gloo":
		return p.gloo(t)
	}
	return p.openMPI(t)
}

// peerOptions returns those of mpi_bench.c.
func (t *table) peerOptions() (options []string) {
	if t.Rewrite {
		options = append(options, "--rewrite")
	}
	if t.Type == "bfloat16" {
		options = append(options, "--bfloat16")
	}
	return options
}

func (t *table) oversubscribed() bool { return t.Ranks > runtime.NumCPU() }

func allreduceIn(from, to human.Size) func(*cell) bool {
	return func(c *cell) bool { return c.Collective == "allreduce" && from <= c.Size && c.Size <= to }
}

func othersUpTo(most human.Size) func(*cell) bool {
	return func(c *cell) bool { return c.Collective != "allreduce" && c.Size <= most }
}

const (
	huge = 1 << 40

	// Open MPI's flags.
	force    = " --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm "
	eagerTCP = " --mca btl_tcp_eager_limit 4194304 --mca btl_tcp_rndv_eager_limit 4194304 --mca btl_tcp_max_send_size 4194304"
)

func (p peer) openMPI(t *table) (all []contender) {
	const (
		bound = " --map-by core:oversubscribe --bind-to core:overload-allowed"
		free  = " --map-by core:oversubscribe --bind-to none"
	)
	base, btl := "", "sm"
	if p.name == "openmpi4" {
		base, btl = "--mca oob_tcp_if_include lo", "vader"
	}
	eager, segment := "", " --mca coll_tuned_allreduce_algorithm_segmentsize 262144"
	if t.Transport == "socket" {
		btl, segment = "tcp", ""
		eager = eagerTCP
	}
	base += fmt.Sprintf(" --allow-run-as-root -n %d --mca btl_tcp_if_include lo --mca pml ob1 --mca btl self,%s --mca mpi_yield_when_idle %t",
		t.Ranks, btl, t.oversubscribed())
	add := func(name, flags, without string, covers func(*cell) bool) {
		command := slices.Concat([]string{p.launcher}, strings.Fields(base+flags), []string{"--mca", "coll", "^hcoll,ucc" + without, p.program})
		all = append(all, contender{name: p.name + " " + name, command: command, env: keepHeap, covers: covers})
	}
	// On a large machine, binding packs the ranks together, which may not pay.
	place := bound
	if runtime.NumCPU() > 4 {
		place = free
		add("bound", bound, "", nil)
	}
	add("default", place, "", nil)
	add("doubling", place+eager+force+"3", "", allreduceIn(0, 64*kib))
	add("ring", place+force+"4", "", allreduceIn(64*kib, 16*mib))
	add("segmented", place+force+"5"+segment, "", allreduceIn(mib, huge))
	if t.Ranks > 2 {
		add("linear", place+eager+force+"1", "", allreduceIn(0, mib))
		add("basic", place+eager, ",tuned", othersUpTo(mib))
	}
	if t.Transport == "socket" {
		add("eager", place+eager, "", othersUpTo(mib))
		return all
	}
	// Shared memory's own limits send 4 KiB and more by rendezvous, and fill its fast boxes soon.
	eager = strings.ReplaceAll(" --mca btl_%_eager_limit 131072 --mca btl_%_max_send_size 131072 --mca btl_%_segment_size 16777216"+
		" --mca btl_%_max_inline_send 8192 --mca btl_%_fbox_size 65536", "%", btl)
	add("eager", place+eager, "", func(c *cell) bool { return c.Size <= mib })
	add("eager ring", place+eager+force+"4", "", allreduceIn(64*kib, mib))
	if t.Ranks > 2 {
		add("eager linear", place+eager+force+"1", "", allreduceIn(0, 64*kib))
	}
	return all
}

// hydra is the launcher of MPICH and of Intel MPI.
func (p peer) hydra(t *table, env []string, flags ...string) []contender {
	launch := []string{p.launcher, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", strconv.Itoa(t.Ranks)}
	return []contender{{name: p.name, command: slices.Concat(launch, flags, []string{p.program}), env: env}}
}

func (p peer) intelMPI(t *table) []contender {
	if t.Transport != "shm" {
		return nil // over TCP it is behind Open MPI, but for an 8 B time too short to have crossed a socket
	}
	root := filepath.Dir(filepath.Dir(p.launcher))
	env := []string{
		"I_MPI_ROOT=" + root, "LD_LIBRARY_PATH=" + root + "/lib", "I_MPI_FABRICS=shm",
		"FI_PROVIDER_PATH=" + root + "/lib", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo",
	}
	if t.oversubscribed() {
		env = append(env, "I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1")
	}
	return p.hydra(t, append(env, keepHeap...))
}

var mpichOverTCP = []string{"MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp"}

func (p peer) mpich(t *table) []contender {
	env := []string{"UCX_NET_DEVICES=lo", "FI_TCP_IFACE=lo"}
	if t.Transport == "socket" {
		env = slices.Concat(env, keepHeap, mpichOverTCP)
	}
	switch {
	case !t.oversubscribed():
		return p.hydra(t, env, "-bind-to", "core")
	case t.Transport == "socket":
		return p.hydra(t, append(env, "MPIR_CVAR_ENABLE_HEAVY_YIELD=1", "MPIR_CVAR_POLLS_BEFORE_YIELD=1"))
	}
	return nil // it spins on shared memory whatever it is told, and takes milliseconds a call
}

func (p peer) gloo(t *table) []contender {
	if t.Transport != "socket" || t.Rewrite {
		return nil // it has nothing but TCP, and its program rewrites nothing
	}
	env := keepHeap
	if !t.oversubscribed() && runtime.NumCPU() <= 4 {
		env = append(slices.Clone(env), "GLOO_BENCH_BIND=1")
	}
	return []contender{{name: p.name, command: []string{p.launcher, p.program, strconv.Itoa(t.Ranks)}, env: env}}
}
