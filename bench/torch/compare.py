"""Times weft beside Gloo from Python, on one host.

    pip install ./python && python bench/torch/compare.py

The same processes hold a group of each back end, and time them in alternating rounds. A
round's time is the slowest rank's mean. The ratio is the median, over the rounds, of Gloo's
time over weft's. Gloo's time is the better of its default two worker threads and one. An
empty call goes to a back end that does nothing, and shows PyTorch's own share.
"""

import argparse
import os
import statistics
import sys
from functools import partial

import torch
import torch.distributed as dist
from timing import Steps, alternate, launch, new_group, ratio, say
from torch import nn
from torch.nn.parallel import DistributedDataParallel

Groups = dict[str, dist.ProcessGroup]


def compare(title: str, steps: Steps, args: argparse.Namespace, calls: int = 0) -> None:
    """Prints one row. With calls, every back end takes the same number of steps."""
    times = alternate(steps, args.rounds, args.seconds, calls)
    ours, empty = times.pop("weft"), times.pop("fake", None)
    theirs = min(times.values(), key=statistics.median)
    gloo, weft = (1e6 * statistics.median(t) for t in (theirs, ours))
    floor = f"{1e6 * statistics.median(empty):>12.1f}" if empty else ""
    say(f"{title:<40}{gloo:>12.1f}{weft:>12.1f}{ratio(theirs, ours):>8.2f}{floor}")


def all_reduce(size: int, groups: Groups, args: argparse.Namespace, async_op: bool) -> None:
    def waited_for(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
        dist.all_reduce(tensor, group=group, async_op=True).wait()

    # The timed calls add zeros, since in place anything else would overflow.
    tensor = torch.zeros(size // 4)
    call = waited_for if async_op else dist.all_reduce
    steps: Steps = {name: partial(call, tensor, group=g) for name, g in groups.items()}
    compare(f"all_reduce, {size} bytes" + (", async" if async_op else ""), steps, args)
    del steps["fake"]
    pattern = torch.arange(len(tensor)) % 251
    for name, step in steps.items():
        tensor.copy_(pattern + dist.get_rank())
        step()
        if not torch.equal(tensor.long(), pattern * args.n + sum(range(args.n))):
            sys.exit(f"{name} gave a wrong sum of {size} bytes")


def ddp(groups: Groups, args: argparse.Namespace, views: bool) -> None:
    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad(set_to_none=not views)
        model(batch).square().mean().backward()
        optimizer.step()

    torch.manual_seed(dist.get_rank())
    batch = torch.randn(args.batch, 1024)
    models = {}
    for name, group in groups.items():
        torch.manual_seed(0)
        layers = (m for _ in range(24) for m in (nn.Linear(1024, 1024), nn.LayerNorm(1024)))
        models[name] = DistributedDataParallel(
            nn.Sequential(*layers), process_group=group, gradient_as_bucket_view=views
        )
    steps: Steps = {
        name: partial(step, model, torch.optim.SGD(model.parameters(), 0.01))
        for name, model in models.items()
    }
    compare("DDP step, 25 M parameters" + (", bucket views" if views else ""), steps, args, 2)
    exactly = {"rtol": 0, "atol": 0} if args.n <= 2 else {}  # two addends have only one order
    torch.testing.assert_close(models["weft"].state_dict(), models["gloo"].state_dict(), **exactly)  # type: ignore[arg-type]


def gloo_with_one_thread(store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
    options._threads = 1
    backend = dist.ProcessGroupGloo(store, rank, size, options)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def run_rank(args: argparse.Namespace) -> None:
    rank, world = dist.get_rank(), dist.group.WORLD
    assert world is not None
    if args.bind:
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpus[rank % len(cpus)]})
    groups = {name: new_group(name) for name in ("gloo", "weft", "fake")}
    store = dist.PrefixStore("one", world.get_group_store())
    groups["gloo, 1 thread"] = gloo_with_one_thread(store, rank, args.n)
    title = f"{args.n} ranks, float32"
    say(f"{title:<40}{'Gloo, us':>12}{'weft, us':>12}{'ratio':>8}{'empty, us':>12}")
    for size in args.sizes:
        for async_op in (False, True):
            all_reduce(size, groups, args, async_op)
    if args.batch:
        del groups["gloo, 1 thread"], groups["fake"]
        for views in (False, True):
            ddp(groups, args, views)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("-n", type=int, default=2, help="ranks (2)")
    add("--sizes", type=int, nargs="*", default=[8, 1 << 10, 1 << 16, 1 << 20, 1 << 24])
    add("--batch", type=int, default=8, help="samples a rank in the DDP step; 0 skips it (8)")
    add("--rounds", type=int, default=7, help="rounds (7)")
    add("--seconds", type=float, default=0.1, help="length of a round of all_reduce (0.1)")
    add("--bind", action="store_true", help="pin each rank to one core")
    args = parser.parse_args()
    if min(args.n, args.rounds) < 1 or any(size < 4 or size % 4 for size in args.sizes):
        parser.error("-n and --rounds must be positive, and sizes positive multiples of 4")
    launch(args.n, run_rank, args)


if __name__ == "__main__":
    main()
