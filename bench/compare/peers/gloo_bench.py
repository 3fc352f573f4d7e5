"""Times and checks Gloo's collectives on float32 over loopback TCP.

    python gloo_bench.py RANKS LOOP_SECONDS LOOPS allreduce:8 allgather:65536 ...

Its method and output are mpi_bench.c's, except that allreduce and reduce are in
place, which is all that torch.distributed offers and is Gloo's best case.

The script starts its own ranks. For several hosts, start it once for each rank, with
GLOO_BENCH_RANK, GLOO_BENCH_IFNAME and GLOO_BENCH_STORE, a new file that all can reach.
"""

import datetime
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

# Before torch loads. Without the first, Gloo listens on the host name's address.
os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_BENCH_IFNAME", "lo")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

FIRST_WARMUP, LATER_WARMUP = 1.5, 0.15  # of a loop's time; the first is for each collective
MAX_CALLS = 1 << 24
PERIOD = 251

# A call, the tensor that it fills, and the offset from the pattern of each block there.
Trial = tuple[Callable[[], object], torch.Tensor, list[float]]


def pattern(count: int) -> torch.Tensor:
    """Small whole numbers, so that a sum is exact in any order."""
    return torch.arange(PERIOD, dtype=torch.float32).repeat(count // PERIOD + 1)[:count]


def round_trip(src: torch.Tensor, out: torch.Tensor) -> None:
    rank = dist.get_rank()
    peer = rank ^ 1
    if peer == dist.get_world_size():
        return
    if rank < peer:
        dist.send(src, peer)
    dist.recv(out, peer)
    if rank > peer:
        dist.send(out, peer)


def prepare(name: str, base: torch.Tensor) -> Trial:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mine = base + rank
    mean = (ranks - 1) / 2
    if name == "allreduce":
        return lambda: dist.all_reduce(mine), mine, [mean]
    if name == "reduce":
        return lambda: dist.reduce(mine, 0), mine, [mean] if rank == 0 else []
    if name == "broadcast":
        return lambda: dist.broadcast(mine, 0), mine, [0]
    if name == "barrier":
        return dist.barrier, mine, []
    if name in ("pingpong", "reducescatter"):
        out = torch.zeros_like(mine)
    else:
        out = torch.zeros(len(base) * ranks)
    if name == "pingpong":
        return lambda: round_trip(mine, out), out, [rank & ~1] if rank ^ 1 < ranks else []
    if name == "allgather":
        return lambda: dist.all_gather_into_tensor(out, mine), out, list(range(ranks))
    src = torch.cat([mine + 7 * block for block in range(ranks)])
    if name == "reducescatter":
        return lambda: dist.reduce_scatter_tensor(out, src), out, [mean + 7 * rank]
    if name == "alltoall":
        return lambda: dist.all_to_all_single(out, src), out, [r + 7 * rank for r in range(ranks)]
    sys.exit(f"unknown collective {name}")


def time_calls(call: Callable[[], object], calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    each = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(each, op=dist.ReduceOp.MAX)
    return float(each.item())


def measure(
    name: str, size: int, warmup: float, loop_seconds: float, loops: int
) -> tuple[float, float]:
    ranks = dist.get_world_size()
    blocks = ranks if name in ("allgather", "reducescatter", "alltoall") else 1
    base = pattern(max(size // 4 // blocks, 1))
    call, out, offsets = prepare(name, base)

    # In-place loops feed on their own results, so it is the first call that is checked.
    time_calls(call, 1)
    for got, offset in zip(out.split(len(base)), offsets, strict=False):
        want = base + offset
        if not torch.equal(got, want.mul_(ranks) if "reduce" in name else want):
            sys.exit(f"rank {dist.get_rank()}: wrong result: {name}")

    calls = 1
    while (each := time_calls(call, calls)) * calls < warmup * loop_seconds:
        calls *= 2
    seconds = []
    for _ in range(loops):
        calls = min(int(loop_seconds / each) + 1, MAX_CALLS)
        before = time.process_time()
        each = time_calls(call, calls)
        cpu = torch.tensor([(time.process_time() - before) / calls], dtype=torch.float64)
        seconds.append(each)
    dist.all_reduce(cpu, op=dist.ReduceOp.MAX)
    return statistics.median(seconds) / (2 if name == "pingpong" else 1), float(cpu.item())


def run_rank(rank: int, ranks: int, store: str) -> None:
    if os.environ.get("GLOO_BENCH_BIND"):
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpus[rank % len(cpus)]})
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    last = ""
    for cell in sys.argv[4:]:
        name, size = cell.split(":")
        warmup = LATER_WARMUP if name == last else FIRST_WARMUP
        last = name
        seconds, cpu = measure(name, int(size), warmup, float(sys.argv[2]), int(sys.argv[3]))
        if rank == 0:
            print(f"{seconds * 1e6:.4f} {cpu * 1e6:.4f}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    ranks = int(sys.argv[1])
    if "GLOO_BENCH_RANK" in os.environ:
        run_rank(int(os.environ["GLOO_BENCH_RANK"]), ranks, os.environ["GLOO_BENCH_STORE"])
        return
    with tempfile.TemporaryDirectory() as folder:
        start_processes(run_rank, (ranks, f"{folder}/store"), ranks, start_method="fork")


if __name__ == "__main__":
    main()
