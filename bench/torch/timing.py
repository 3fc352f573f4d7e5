"""What the benchmarks here share: starting ranks, and timing steps in alternating rounds."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import weft_torch
from torch.multiprocessing.spawn import start_processes
from torch.testing._internal.distributed import fake_pg  # noqa: F401, the back end "fake"

Steps = dict[str, Callable[[], object]]
Times = dict[str, list[float]]


def launch(size: int, work: Callable[[Any], None], args: Any) -> None:
    """Runs work(args) in each rank, with Gloo as the default group and one thread for computing."""
    weft_torch.register()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["WEFT_SOCKET_IFNAME"] = "lo"

    def run_rank(rank: int, path: str) -> None:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
        work(args)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        start_processes(run_rank, (f"{folder}/store",), size, start_method="fork")


def new_group(backend: str) -> dist.ProcessGroup:
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)
    return group


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def seconds_per_call(step: Callable[[], object], calls: int) -> float:
    """Returns the slowest rank's mean, once its GPU, if it uses one, is done."""

    def finish() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    dist.barrier()
    step()  # ranks leave a barrier far apart, but a collective together
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    finish()
    each = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(each, dist.ReduceOp.MAX)
    return each.item()


def alternate(steps: Steps, rounds: int, seconds: float = 0, calls: int = 0) -> Times:
    """Times each step in each round, for about that many seconds or else that many calls."""
    counts = {}
    for name, step in steps.items():
        seconds_per_call(step, 2)
        counts[name] = calls or int(seconds / seconds_per_call(step, 5)) + 1
    times: Times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(seconds_per_call(step, counts[name]))
    return times


def ratio(over: list[float], under: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(over, under, strict=True))
