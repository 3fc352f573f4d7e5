"""batch_isend_irecv: one call for CUDA tensors, and a call for each CPU tensor."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp, irecv, isend
from weft_torch import MismatchError


def treat_as_cuda(device):
    """Sends CPU tensors down the path of CUDA's, so that it runs without a GPU."""
    if device == "cpu":
        dist.group.WORLD._get_backend(torch.device("cpu"))._batch_cpu_messages()


def test_cpu_tensors_keep_a_work_each(ranks):
    def body(rank):
        early, late = torch.zeros(1), torch.zeros(1)
        ops = [P2POp(irecv, late, 1 - rank, tag=1), P2POp(irecv, early, 1 - rank, tag=2)]
        works = dist.batch_isend_irecv([*ops, P2POp(isend, torch.ones(1), 1 - rank, tag=2)])
        assert len(works) == 3
        works[1].wait()
        dist.send(early + 1, 1 - rank, tag=1)
        works[0].wait()
        works[2].wait()
        assert (early.item(), late.item()) == (1, 2)

    ranks(2, body)


def test_a_batch_is_one_call(ranks, device):
    def body(rank):
        treat_as_cuda(device)
        peer = 1 - rank
        both = torch.full((1 << 19,), rank, device=device)  # is sent, and received into
        strided = torch.full((3, 2), rank + 0.5, device=device).t()
        got = torch.zeros(3, 2, device=device).t()
        ops = [P2POp(irecv, both, peer, tag=1), P2POp(irecv, got, peer, tag=2)]
        ops += [P2POp(isend, strided, peer, tag=2), P2POp(isend, both, peer, tag=1)]
        with torch.autograd.profiler.profile() as profile:
            (work,) = dist.batch_isend_irecv(ops)
            del ops, strided
            work.wait()
        assert [e.name for e in profile.function_events if "weft" in e.name] == ["weft:coalesced"]
        assert both.unique().tolist() == [peer]
        assert got.unique().tolist() == [peer + 0.5]

    ranks(2, body)


@pytest.mark.parametrize(("tag", "error"), [(-1, ValueError), ("no number", TypeError)])
def test_an_exception_drops_the_batch_and_leaves_the_group_usable(ranks, tag, error):
    def body(rank):
        treat_as_cuda("cpu")
        x, got = torch.ones(1), torch.zeros(1)
        ops = [P2POp(isend, x * 9, 1 - rank), P2POp(irecv, got, 1 - rank, tag=tag)]
        with pytest.raises(error):
            dist.batch_isend_irecv(ops)
        dist.all_reduce(x)
        work = isend(x, 1 - rank)
        dist.recv(got, 1 - rank)
        work.wait()
        assert got.item() == 2

    ranks(2, body)


def test_each_receive_of_a_batch_checks_its_length(ranks):
    def body(rank):
        treat_as_cuda("cpu")
        if rank == 1:
            dist.send(torch.ones(2), 0)
            dist.send(torch.ones(1), 0)
            dist.group.WORLD.get_group_store().wait(["seen"])
            return dist.distributed_c10d._abort_process_group()
        (work,) = dist.batch_isend_irecv([P2POp(irecv, torch.zeros(2), 1) for _ in range(2)])
        with pytest.raises(MismatchError, match="sent 1 elements"):
            work.wait()
        dist.group.WORLD.get_group_store().set("seen", "")

    ranks(2, body)
