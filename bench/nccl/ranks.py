"""What each rank does in the jobs that run.py starts."""

import contextlib
import copy
import ctypes
import os
import random
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

BACKEND, DEVICE = "nccl", "cuda"

# The range tells weft's connections from those of NCCL's own start-up.
WEFT_PORTS = range(21000, 22000)
RESET_SETTINGS = {"WEFT_PORT_RANGE": f"{WEFT_PORTS[0]}-{WEFT_PORTS[-1]}"}


def versions() -> str:
    return f"PyTorch {torch.__version__}, NCCL {torch.cuda.nccl.version()}, {os.cpu_count()} cores"


@contextlib.contextmanager
def joined(rank: int, size: int, store: str) -> Iterator[None]:
    torch.set_num_threads(1)
    dist.init_process_group(BACKEND, init_method=f"file://{store}", rank=rank, world_size=size)
    yield
    dist.destroy_process_group()


def data(rank: int, count: int) -> torch.Tensor:
    """Small whole numbers, whose sums are exact."""
    return ((torch.arange(count, device=DEVICE) * (2 * rank + 1) + rank) % 1021).float()


def total(count: int) -> torch.Tensor:
    return torch.stack([data(r, count) for r in range(dist.get_world_size())]).sum(0)


def expect(what: str, got: torch.Tensor, want: torch.Tensor) -> None:
    if not torch.equal(got, want):
        raise AssertionError(f"{what} of {want.numel()} elements is wrong")


def check_collectives(count: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    x = data(rank, count)
    dist.all_reduce(x)
    expect("allreduce", x, total(count))

    gathered = torch.empty(size * count, device=DEVICE)
    dist.all_gather_into_tensor(gathered, data(rank, count))
    expect("allgather", gathered, torch.cat([data(r, count) for r in range(size)]))

    dist.reduce_scatter_tensor(x, data(rank, size * count))
    expect("reduce-scatter", x, total(size * count)[rank * count :][:count])

    x = data(rank, count)
    dist.broadcast(x, src=size - 1)
    expect("broadcast", x, data(size - 1, count))

    left, right = (rank - 1) % size, (rank + 1) % size
    pair = [dist.P2POp(dist.isend, data(rank, count), right), dist.P2POp(dist.irecv, x, left)]
    for request in dist.batch_isend_irecv(pair):
        request.wait()
    expect("send and receive", x, data(left, count))


def check_ddp() -> None:
    """A few steps must match one process that trains on all the ranks' batches."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1)
    layers = [torch.nn.Linear(512, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 512)]
    alone = torch.nn.Sequential(*layers).to(DEVICE, torch.float64)
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for _ in range(4):
        batch = torch.randn(size, 8, 512).to(DEVICE, torch.float64)
        for model, inputs in ((alone, batch), (shared, batch[rank])):
            model.zero_grad()
            (model(inputs) - inputs).square().mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    assert parameter.grad is not None
                    parameter.sub_(parameter.grad)
    for got, want in zip(shared.parameters(), alone.parameters(), strict=True):
        if (got - want).abs().max() > 1e-10:
            raise AssertionError("DDP's weights differ from those of one process")


def check_all() -> float:
    for count in (1, 1000, 100_003, 6_000_001):
        check_collectives(count)
    check_ddp()
    return 0


def reset_one() -> bool:
    """Reset one of weft's connections in this process, by connecting it to no address."""
    names = os.listdir("/proc/self/fd")
    random.shuffle(names)
    for name in names:
        with contextlib.suppress(OSError):  # descriptors come and go
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as s:
                if s.family not in (socket.AF_INET, socket.AF_INET6):
                    continue
                if s.getpeername()[1] in WEFT_PORTS or s.getsockname()[1] in WEFT_PORTS:
                    return bool(ctypes.CDLL(None).connect(s.fileno(), bytes(16), 16) == 0)
    return False


def check_under_resets() -> float:
    """Check everything while connections are reset, set-up included. Return how many were."""
    resets, stop = 0, threading.Event()

    def keep_resetting() -> None:
        nonlocal resets
        while not stop.wait(random.uniform(0, 0.02)):
            resets += reset_one()

    thread = threading.Thread(target=keep_resetting, daemon=True)
    thread.start()
    check_all()
    stop.set()
    thread.join()
    if resets == 0:
        raise AssertionError("no connection could be reset")
    return resets


def loopback_bytes() -> int:
    rows = (
        line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().split("\n")
    )
    return next(int(row[1]) for row in rows if row[:1] == ["lo"])


def time_allreduce() -> float:
    """Return the GB/s of a 128 MiB allreduce."""
    count, calls = 32 << 20, 20
    x = data(dist.get_rank(), count)
    for _ in range(4):
        dist.all_reduce(x)
    x[0].item()  # waits for the GPU
    start, before = time.perf_counter(), loopback_bytes()
    for _ in range(calls):
        dist.all_reduce(x)
    x[0].item()
    seconds = time.perf_counter() - start
    if loopback_bytes() - before < 2 * (calls - 1) * x.nbytes:
        raise AssertionError("the data did not go over TCP")
    expect("allreduce", x, total(count) * 2.0 ** (calls + 3))  # each call but the first doubles it
    return calls * x.nbytes / seconds / 1e9
