"""Times a DDP step of GPT-2 small, with two ranks that share one GPU.

    python bench/torch/gpt2.py

The model has 124 M parameters, and a rank takes 8 x 512 tokens under bfloat16 autocast. TCP
is on loopback. All the set-ups train in the same processes, in alternating rounds, and must
end with the same loss and with equal replicas.
"""

import argparse
import copy
import os
import statistics
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from timing import Steps, alternate, launch, new_group, ratio, say, seconds_per_call
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

WORDS, POSITIONS, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 12

# The best that bench/nccl/run.py finds.
TUNED_NCCL = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_BUFFSIZE": str(64 << 20),
    "NCCL_MIN_NCHANNELS": "4",
    "NCCL_SOCKET_NTHREADS": "4",
    "NCCL_NSOCKS_PERTHREAD": "1",
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(POSITIONS, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the loss."""
        x = functional.embedding(tokens[:, :-1], self.words) + self.positions[: tokens.size(1) - 1]
        logits = functional.linear(self.blocks(x), self.words)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def make_group(setup: str) -> dist.ProcessGroup:
    if setup == "nccl-tcp":  # NCCL reads these at its first call, and needs a host for each rank
        os.environ.update(TUNED_NCCL, NCCL_HOSTID=f"host{dist.get_rank()}")
    settings = {"WEFT_TRANSPORT": "socket"} if setup == "weft-tcp" else {}
    with mock.patch.dict(os.environ, settings):
        return new_group(setup.removesuffix("-tcp"))


def loopback_bytes() -> int:
    rows = (row.replace(":", " ").split() for row in Path("/proc/net/dev").read_text().split("\n"))
    return next(int(row[1]) for row in rows if row[:1] == ["lo"])


def run_rank(args: argparse.Namespace) -> None:
    def step(name: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        losses[name] = loss.detach()

    torch.manual_seed(0)
    with torch.device("cuda"):
        first = GPT2()
        tokens = torch.randint(WORDS, (2, 8, 513))[dist.get_rank()]
    # Weft's groups come first, since weft reads NCCL's settings too.
    groups = {setup: make_group(setup) for setup in sorted(args.setups, reverse=True)}
    models: dict[str, nn.Module] = {"no allreduce": first}
    for setup, group in groups.items():
        models[setup] = DistributedDataParallel(
            copy.deepcopy(first), process_group=group, gradient_as_bucket_view=args.views
        )
    losses: dict[str, Tensor] = {}
    steps: Steps = {
        name: partial(step, name, model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True))
        for name, model in models.items()
    }
    times = alternate(steps, args.rounds, calls=args.steps)
    for name, each in times.items():
        rounds = " ".join(f"{1e3 * t:.0f}" for t in each)
        say(f"{name:<14}{1e3 * statistics.median(each):>7.1f} ms  ({rounds})")
    if {"nccl-tcp", "weft-tcp"} <= set(times):
        say(f"NCCL's time over weft's, on TCP: {ratio(times['nccl-tcp'], times['weft-tcp']):.2f}")

    for setup in groups:
        before = loopback_bytes()
        seconds_per_call(steps[setup], 1)
        if (loopback_bytes() - before > first.words.nbytes) == (setup == "weft"):
            sys.exit(f"{setup} took the wrong path")
    for setup in groups:
        torch.testing.assert_close(losses[setup], losses[args.setups[0]], rtol=1e-2, atol=0)
        sums = torch.stack([p.detach().double().sum() for p in models[setup].parameters()]).cpu()
        theirs = sums.clone()
        dist.broadcast(theirs, 0)
        if not torch.equal(sums, theirs):
            sys.exit(f"the replicas differ under {setup}")


def main() -> None:
    setups = ["weft", "weft-tcp", "nccl-tcp"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--setups", nargs="+", choices=[*setups, "gloo"], default=setups)
    add("--rounds", type=int, default=5, help="rounds (5)")
    add("--steps", type=int, default=4, help="steps in a round (4)")
    add("--views", action="store_true", help="set DDP's gradient_as_bucket_view")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be positive")
    launch(2, run_rank, args)


if __name__ == "__main__":
    main()
