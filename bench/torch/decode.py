"""Times tensor-parallel decoding on the CPU, with weft, with Gloo and with no allreduce.

    python bench/torch/decode.py -n 8

One token passes 12 transformer layers, of which each rank holds a share of the heads and of
the MLP. That takes 24 allreduces of one row. The ratio is the median, over alternating rounds,
of the time over that with no allreduce. Empty calls go to a back end that does nothing, and
show PyTorch's own share.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from timing import Steps, alternate, launch, new_group, ratio, say
from torch import Tensor
from torch.nn import functional

LAYERS, HEAD, CONTEXT = 12, 32, 128

Reduce = Callable[[Tensor], object]


class Shard:
    """One rank's share of a layer, with its cache of keys and values."""

    def __init__(self, width: int, share: int) -> None:
        shapes = (3 * share, width), (width, share), (4 * share, width), (width, 4 * share)
        self.qkv, self.out, self.up, self.down = (torch.randn(s) / width**0.5 for s in shapes)
        self.cache = torch.randn(2, 1, share // HEAD, CONTEXT, HEAD)

    def __call__(self, x: Tensor, reduce: Reduce) -> Tensor:
        normal = partial(functional.layer_norm, normalized_shape=x.shape[1:])
        qkv = functional.linear(normal(x), self.qkv).view(3, 1, -1, 1, HEAD)
        self.cache[:, :, :, -1:] = qkv[1:]
        mixed = functional.scaled_dot_product_attention(qkv[0], self.cache[0], self.cache[1])
        y = functional.linear(mixed.view(1, -1), self.out)
        reduce(y)
        x = x + y
        y = functional.linear(functional.gelu(functional.linear(normal(x), self.up)), self.down)
        reduce(y)
        return x + y


@torch.inference_mode()
def run_rank(args: argparse.Namespace) -> None:
    def decode(reduce: Reduce) -> Tensor:
        x = token
        for shard in shards:
            x = shard(x, reduce)
        return x

    weft = new_group("weft")
    blocking = dist.AllreduceOptions()
    blocking.asyncOp = False
    reductions: dict[str, Reduce] = {
        "no allreduce": lambda _: None,
        "empty calls": partial(dist.all_reduce, group=new_group("fake")),
        "weft": partial(dist.all_reduce, group=weft),
        "weft, direct": lambda y: weft.allreduce([y], blocking),  # without all_reduce's checks
        "weft, async": lambda y: weft.allreduce([y]).wait(),  # as DTensor's collectives are
        "Gloo": dist.all_reduce,
    }
    steps: Steps = {name: partial(decode, reduce) for name, reduce in reductions.items()}
    for width in args.widths:
        torch.manual_seed(0)
        token = torch.randn(1, width)
        torch.manual_seed(1 + dist.get_rank())
        shards = [Shard(width, width // args.n) for _ in range(LAYERS)]
        want = steps["Gloo"]()
        for name in ("weft", "weft, direct", "weft, async"):
            torch.testing.assert_close(steps[name](), want, rtol=1e-3, atol=1e-3)
        times = alternate(steps, args.rounds, args.seconds)
        for name, each in times.items():
            micros, slowdown = 1e6 * statistics.median(each), ratio(each, times["no allreduce"])
            say(f"{args.n} ranks, width {width}, {name:<14}{micros:>10.0f} us{slowdown:>8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("-n", type=int, default=8, help="ranks (8)")
    add("--widths", type=int, nargs="*", default=[256, 768], help="of the model (256 768)")
    add("--rounds", type=int, default=9, help="rounds (9)")
    add("--seconds", type=float, default=0.1, help="length of a round (0.1)")
    args = parser.parse_args()
    if min(args.n, args.rounds, *args.widths) < 1 or any(w % (args.n * HEAD) for w in args.widths):
        sys.exit(f"-n and --rounds must be positive, and widths multiples of {HEAD} times -n")
    launch(args.n, run_rank, args)


if __name__ == "__main__":
    main()
