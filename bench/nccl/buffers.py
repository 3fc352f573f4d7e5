"""Time weft's calls on GPU buffers beside NCCL's, over TCP on loopback, on one GPU.

    go build ./cmd/weft && python bench/nccl/buffers.py ./weft

The two take turns. A time is the slowest rank's mean over a run of calls, and the ratio is
the median, over the rounds, of NCCL's time over weft's. Both check their sums.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from functools import partial

import ranks
import run
import torch
import torch.distributed as dist

SIZES = [64 << 10, 1 << 20, 16 << 20, 128 << 20]

# The best that run.py finds.
TUNED = run.SOCKET | run.SETUPS["64 MiB buffer, 4 channels"]
TUNED |= {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "1"}


def time_nccl(size: int, hosts: dist.ProcessGroup, calls: int = 10) -> float:
    """Return µs."""
    x = ranks.data(dist.get_rank(), size // 4)
    dist.all_reduce(x)
    torch.cuda.synchronize()
    dist.barrier(hosts)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(x)
    torch.cuda.synchronize()
    each = torch.tensor([1e6 * (time.perf_counter() - start) / calls])
    ranks.expect("allreduce", x, ranks.total(size // 4) * float(dist.get_world_size()) ** calls)
    dist.all_reduce(each, dist.ReduceOp.MAX, hosts)
    return each.item()


def time_weft(command: str, size: int) -> list[float]:
    """Return µs for each size. The command fails on a wrong sum."""
    sizes = ",".join(map(str, SIZES))
    argv = [command, "bench", "-n", str(size), "--device", "cuda", "--sizes", sizes]
    argv += ["--loops", "3", "--format", "json"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    report = subprocess.check_output(argv, env=env | {"WEFT_TRANSPORT": "socket"})
    return [row["time"] for row in json.loads(report)]


def compare(command: str, rounds: int) -> float:
    hosts = dist.new_group(backend="gloo")  # NCCL's barrier would keep the GPU busy
    assert isinstance(hosts, dist.ProcessGroup)
    theirs, ours = [], []
    for _ in range(rounds):
        theirs.append([time_nccl(size, hosts) for size in SIZES])
        if dist.get_rank() == 0:
            ours.append(time_weft(command, dist.get_world_size()))
        dist.barrier(hosts)
    for i, size in enumerate(SIZES if ours else []):
        nccl, weft = (statistics.median(times[i] for times in side) for side in (theirs, ours))
        ratio = statistics.median(a[i] / b[i] for a, b in zip(theirs, ours, strict=True))
        print(f"{size:>12}{nccl:>12.0f}{weft:>12.0f}{ratio:>8.2f}", flush=True)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weft", help="the path of the weft command")
    parser.add_argument("-n", type=int, default=2, choices=[2, 4], help="ranks")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(ranks.versions(), f"{args.n} ranks", sep=", ")
    print(f"{'bytes':>12}{'NCCL, µs':>12}{'weft, µs':>12}{'ratio':>8}", flush=True)
    run.run_job(partial(compare, args.weft, args.rounds), args.n, TUNED, 600)


if __name__ == "__main__":
    main()
