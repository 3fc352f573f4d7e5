"""DDP that outlives killed ranks and takes in their replacements, with no checkpoint.

weft run -n 3 --restarts 1 python -u elastic_ddp.py --kill-rank 0
"""

import argparse
import hashlib
import os
import signal
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import weft_torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH = 48  # for all the ranks together, however many there are
LOOK_EVERY = 10  # steps between looks for newcomers


class State:
    """All that training needs. It changes only once a step's allreduces have succeeded."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.step = 0


def from_rank_0(state: State) -> State:
    """Returns a copy of the oldest member's state. Others may be a step apart, or have none.

    A copy cannot be left half written, and has none of the last DDP's hooks.
    """
    sent: list[Any] = [state.step, state.model.state_dict(), state.optimizer.state_dict()]
    dist.broadcast_object_list(sent, src=0)
    copy = State()
    copy.step = sent[0]
    copy.model.load_state_dict(sent[1])
    copy.optimizer.load_state_dict(sent[2])
    return copy


def admit(missing: int, wait: float) -> bool:
    """Lets newcomers in, and tells whether the group has changed."""
    count = torch.tensor(max(missing, weft_torch.waiting()))
    dist.broadcast(count, src=0)  # the ranks hear of newcomers at different times
    if count <= 0:
        return False
    try:
        weft_torch.grow(int(count), timedelta(seconds=wait))
    except weft_torch.WeftError:
        if weft_torch.failure():
            raise
        return False  # too few came, and the group is as it was
    return True


def train(state: State, options: argparse.Namespace) -> bool:
    """Trains until the end, and returns True, or until the group has grown."""
    rank, size = dist.get_rank(), dist.get_world_size()
    report(f"training with {size} ranks from step {state.step}")
    model = DistributedDataParallel(state.model, init_sync=False)
    while state.step < options.steps:
        if (weft_torch.member_id(), state.step) == (options.kill_rank, options.kill_step):
            os.kill(os.getpid(), signal.SIGKILL)
        batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(state.step))
        x = batch[rank::size]
        errors = model(x) - x.sum(1, keepdim=True).sin()
        loss = errors.square().sum() * size / BATCH  # DDP divides by the size
        state.optimizer.zero_grad()
        loss.backward()
        state.optimizer.step()
        state.step += 1
        if state.step % LOOK_EVERY == 0 and admit(0, options.wait):
            return False
    dist.barrier()  # nobody leaves while another may still need the state
    return True


def main(options: argparse.Namespace) -> State:
    full_size = int(os.environ["WORLD_SIZE"])
    state = State()
    weft_torch.join()  # in a replacement, this waits to be let in
    while True:  # every new group starts here, on members and newcomers alike
        try:
            if admit(full_size - dist.get_world_size(), options.wait):
                continue
            state = from_rank_0(state)
            if train(state, options):
                return state
        except RuntimeError:  # which is all that DDP keeps of an error's class
            lost = weft_torch.failure()
            if not isinstance(lost, weft_torch.RankError):
                raise
            weft_torch.shrink()
            report(str(lost))


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--kill-rank", type=int, help="this rank kills itself")
    parser.add_argument("--kill-step", type=int, default=100, help="at this step")
    parser.add_argument("--wait", type=float, default=60, help="seconds to wait for a replacement")
    weights = nn.utils.parameters_to_vector(main(parser.parse_args()).model.parameters())
    digest = hashlib.sha256(str(weights.tolist()).encode()).hexdigest()
    print(f"member {weft_torch.member_id()} ends with weights {digest[:16]}")
    dist.destroy_process_group()
