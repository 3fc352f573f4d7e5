"""Runs PyTorch's own suite for back ends, and fails if any test does.

    python torch_suite.py [--backend gloo] [-k REGEX] [--jobs 4]

The back end is asked for all that Gloo is asked for, for the all_to_all tests that PyTorch keeps
for MPI, and for the GPU tests that can move to the CPU. PyTorch is imported once, and each test
gets newly forked ranks.
"""

import argparse
import faulthandler
import gc
import importlib.util
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import types
import unittest
import warnings
from datetime import timedelta
from pathlib import Path

RANKS = 3  # the subgroup tests need so many
LIMIT = 120  # seconds for one test
SKIPPED = 77  # a rank's exit status

os.environ.update(
    BACKEND="gloo",  # what the suite's decorators see
    WORLD_SIZE=str(RANKS),
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    WEFT_SOCKET_IFNAME="lo",
    WEFT_NCCL_FILES="0",
    OMP_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
    PYTORCH_PRINT_REPRO_ON_FAILURE="0",
)
warnings.simplefilter("ignore")
if importlib.util.find_spec("expecttest") is None:  # only its base class is used
    sys.modules["expecttest"] = types.ModuleType("expecttest")
    vars(sys.modules["expecttest"]).update(
        TestCase=type("TestCase", (unittest.TestCase,), {}), ACCEPT=False
    )

import torch  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.distributed as dist  # noqa: E402
import weft_torch  # noqa: E402, F401
from torch.testing._internal import common_distributed, common_utils  # noqa: E402

EDITS = [
    (r'BACKEND != "mpi", "Only MPI supports', 'False, "'),
    (r'if BACKEND == "mpi" or BACKEND == "gloo":', "if True:"),
    (r"@skip_if_small_worldsize", f"@require_world_size({RANKS})"),
    # Most DDP tests want a GPU only to hold the model.
    (r"@skip_if_lt_x_gpu\((.*)\)", "@(lambda test: test)"),
    (r"@skip_if_no_gpu", '@unittest.skip("needs a GPU")'),
    (r"device_ids=\[(self\.rank|rank|device_id|device)\]", "device_ids=None"),
    (r'\bdevice=((self\.rank|rank|my_rank|device_id)\b|"cuda")', 'device="cpu"'),
    (r"\.to\((self\.rank|rank|device_id)\)", '.to("cpu")'),
    (r"time\.sleep\(0\.1\)", "time.sleep(0.01)"),  # between looks at its barrier of files
    # DDP's log calls every back end that is not PyTorch's own "custom".
    (r'(get\("backend_name"\)), dist.get_backend\(group_id\)', r"\1, group_id.name()"),
]

# Moved to the CPU, these fail on Gloo too.
NEEDS_GPU = re.compile(
    r"test_(average_parameters|stateless_api_with_ddp|sync_bn_logged"
    r"|monitored_barrier_allreduce_hang.*|ddp_(apply_optim_in_backward.*|device|inference"
    r"|native_mixed_precision_(no_)?grad_as.*|new_tensor_in_fwd.*|returns_tensor_with_no_grad"
    r"|shared_grad_acc_unused_params|uneven_inputs|uneven_inputs_stop_iteration_sync_bn))"
)


def load_suite(backend):
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.cuda.set_device = lambda *_, **__: None
    torch.cuda.synchronize = lambda *_, **__: None
    common_distributed.init_multigpu_helper = lambda size, _: {r: [r] for r in range(size)}

    spec = importlib.util.find_spec("torch.testing._internal.distributed.distributed_test")
    source = Path(spec.origin).read_text()
    for old, new in EDITS:
        source = re.sub(old, new, source)
    suite = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, spec.origin, "exec"), vars(suite))

    suite.BACKEND = os.environ["BACKEND"] = backend
    # Or the checks of profiler events would be passed over in silence.
    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    for feature in ("ddp", "subgroup"):
        common_distributed.DistTestCases.backend_feature[feature].add(backend)
    suite.Case = type("Case", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    return suite


def run_rank(suite, name, rank, folder):
    """Does what the suite's own launcher does, and returns the exit status."""
    suite.INIT_METHOD = f"file://{folder}/init_dir/shared"
    os.environ.update(TEMP_DIR=folder, INIT_METHOD=suite.INIT_METHOD, RANK=str(rank))
    case = suite.Case(name)
    case.rank, case.file_name = rank, f"{folder}/store"
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
    try:
        dist.init_process_group(suite.BACKEND, case.init_method, timeout, RANKS, rank)
        case._barrier(timeout=LIMIT)
        common_utils.SEED = 1234
        common_utils.set_rng_seed(1234)
        getattr(case, name)()
        case._barrier(timeout=LIMIT)
        dist.destroy_process_group()
    except unittest.SkipTest:
        return SKIPPED
    except SystemExit as stop:
        skips = [skip.exit_code for skip in common_distributed.TEST_SKIPS.values()]
        return SKIPPED if stop.code in skips else int(bool(stop.code))
    return 0


class Job:
    """One test's ranks."""

    def __init__(self, suite, name):
        self.name, self.began = name, time.monotonic()
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "log")
        for part in ("barrier", "test_dir", "init_dir"):
            Path(self.folder.name, part).mkdir()
        self.pids = [self.fork(suite, rank) for rank in range(RANKS)]

    def fork(self, suite, rank):
        if pid := os.fork():
            return pid
        status = 1
        try:
            log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            faulthandler.dump_traceback_later(LIMIT, exit=True)
            status = run_rank(suite, self.name, rank, self.folder.name)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def poll(self):
        """Returns the outcome once there is one."""
        status = 0
        for pid in list(self.pids):
            ended, how = os.waitpid(pid, os.WNOHANG)
            if ended:
                self.pids.remove(pid)
                status = status or os.waitstatus_to_exitcode(how)
        if self.pids and not status:
            return None
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        outcome = {0: "passed", SKIPPED: "skipped"}.get(status, "FAILED")
        print(f"{outcome:7} {time.monotonic() - self.began:5.1f} s  {self.name}", flush=True)
        if outcome == "FAILED":
            print(f"status {status}:", self.log.read_text()[-3000:], flush=True)
        self.folder.cleanup()
        return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="weft")
    parser.add_argument("-k", default="", help="run the tests that match")
    parser.add_argument("--jobs", type=int, default=4, help="tests at once (4)")
    parser.add_argument("--at-least", type=int, default=1, help="tests that must pass (1)")
    args = parser.parse_args()

    suite = load_suite(args.backend)
    names = [
        name
        for name in dir(suite.Case)
        if name.startswith("test_")
        and re.search(args.k, name)
        and not NEEDS_GPU.fullmatch(name)
        and not getattr(getattr(suite.Case, name), "__unittest_skip__", False)
    ]
    gc.freeze()  # or each rank's collector would copy every page
    jobs, outcomes = [], []
    while names or jobs:
        while names and len(jobs) < args.jobs:
            jobs.append(Job(suite, names.pop(0)))
        time.sleep(0.02)
        for job in list(jobs):
            if outcome := job.poll():
                jobs.remove(job)
                outcomes.append(outcome)
    counts = {outcome: outcomes.count(outcome) for outcome in ("passed", "FAILED", "skipped")}
    print(f"{args.backend}, PyTorch {torch.__version__}: {counts}")
    sys.exit(counts["FAILED"] > 0 or counts["passed"] < args.at_least)


if __name__ == "__main__":
    main()
