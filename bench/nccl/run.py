"""Check and time weft as NCCL's network, under PyTorch, on a machine with one GPU.

    go build -buildmode=c-shared -o libnccl-net-weft.so ./cmd/libweft
    python bench/nccl/run.py ./libnccl-net-weft.so check time

Each rank claims a host of its own, so that all traffic takes the network: TCP on loopback.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ranks

Settings = dict[str, str]

BIG_BUFFER: Settings = {"NCCL_BUFFSIZE": str(64 << 20)}
SETUPS: dict[str, Settings] = {
    "64 MiB buffer": BIG_BUFFER,
    "default buffer": {},
    # With NCCL's own choice of 2, the GPU's copies to host memory set the pace.
    "64 MiB buffer, 4 channels": BIG_BUFFER | {"NCCL_MIN_NCHANNELS": "4"},
}
SOCKET: Settings = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}
TUNINGS = [(2, 1), (2, 2), (3, 1), (4, 1), (4, 2), (4, 4), (8, 1), (8, 2)]  # threads, sockets each


def run_job(work: Callable[[], float], size: int, settings: Settings, limit: float) -> list[float]:
    """Run work on every rank, and return what each of them gave."""
    # Forking saves importing PyTorch again; this process never touches the GPU.
    context = multiprocessing.get_context("fork")
    results: multiprocessing.Queue[float] = context.Queue()
    shared = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} | settings
    with tempfile.TemporaryDirectory() as folder:

        def rank_main(rank: int) -> None:
            os.environ.update(shared, NCCL_HOSTID=f"host{rank}")
            with ranks.joined(rank, size, f"{folder}/store"):
                result = work()
            results.put(result)

        processes = [context.Process(target=rank_main, args=(r,)) for r in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.02)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
    if codes != [0] * size:
        raise RuntimeError(f"the ranks ended with {codes} (None: hung) under {settings}")
    return [results.get() for _ in processes]


def check(weft: Settings, limit: float) -> None:
    for size in (2, 4):
        run_job(ranks.check_all, size, weft, limit)
        print(f"{size} ranks: right", flush=True)
        resets = run_job(ranks.check_under_resets, size, weft | ranks.RESET_SETTINGS, limit)
        print(f"{size} ranks: right through {sum(resets):.0f} resets", flush=True)


def compare(weft: Settings, setup: str, rounds: int, limit: float) -> None:
    def measure(settings: Settings) -> float:
        return min(run_job(ranks.time_allreduce, 2, settings | SETUPS[setup], limit))

    def tuned(tuning: tuple[int, int]) -> Settings:
        names = ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD")
        return SOCKET | dict(zip(names, map(str, tuning), strict=True))

    print(f"\n128 MiB allreduce, 2 ranks, {setup}, GB/s", flush=True)
    trials = {tuning: measure(tuned(tuning)) for tuning in TUNINGS}
    print("Socket by threads x sockets:", *(f"{t}x{s} {v:.2f}" for (t, s), v in trials.items()))
    threads, sockets = best = max(trials, key=lambda tuning: trials[tuning])
    networks = {"weft": weft, "Socket": SOCKET, f"Socket {threads}x{sockets}": tuned(best)}
    runs = [{name: measure(settings) for name, settings in networks.items()} for _ in range(rounds)]
    for name in networks:
        speeds = [run[name] for run in runs]
        ratio = statistics.median(run["weft"] / run[name] for run in runs)
        each = " ".join(f"{speed:.2f}" for speed in speeds)
        print(f"{name:12}{statistics.median(speeds):6.2f}  weft/this {ratio:.2f}  ({each})")


def weft_settings(library: Path) -> Settings:
    # With NCCL_NET set, NCCL fails rather than use another network.
    return {"NCCL_NET": "weft", "NCCL_NET_PLUGIN": str(library.resolve(strict=True))}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", type=Path, help="the path of libnccl-net-weft.so")
    parser.add_argument("steps", nargs="+", choices=["check", "time"])
    parser.add_argument("--rounds", type=int, default=5, help="alternating rounds of timing")
    parser.add_argument("--limit", type=float, default=120, help="seconds before a job is hung")
    args = parser.parse_args()
    print(ranks.versions(), flush=True)
    try:
        weft = weft_settings(args.library)
        if "check" in args.steps:
            check(weft, args.limit)
        if "time" in args.steps:
            for setup in SETUPS:
                compare(weft, setup, args.rounds, args.limit)
    except (OSError, RuntimeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
