"""Corners that programs written for Gloo rely on, and that PyTorch's suite leaves out."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from weft_torch import MismatchError, RankError, WeftError


@pytest.mark.parametrize(("shape", "sparse_dim"), [((9, 2), 1), ((4, 2), 2), ((4,), 1)])
def test_sparse_shapes_must_agree(ranks, shape, sparse_dim):
    def body(rank):
        x = torch.ones(shape).to_sparse(sparse_dim) if rank else torch.ones(4, 2).to_sparse(1)
        with pytest.raises(MismatchError):
            dist.all_reduce(x)

    ranks(2, body)


def test_a_receive_may_be_waited_for_past_the_groups_timeout(ranks):
    def body(rank):
        world, got = dist.group.WORLD, torch.zeros(1)
        store = world.get_group_store()
        world._get_backend(torch.device("cpu")).set_timeout(timedelta(seconds=0.3))
        if rank == 1:
            time.sleep(1.5)
            dist.send(torch.ones(1), 0)
            store.wait(["timed out"])
            return
        dist.irecv(got, 1).wait(timedelta(seconds=60))
        assert got.item() == 1
        work = dist.irecv(got, 1)
        with pytest.raises(WeftError, match="still running"):
            work.wait(timedelta(seconds=0.1))
        with pytest.raises(RankError, match="rank 1"):
            work.wait()
        store.set("timed out", "")

    ranks(2, body)


def test_an_async_barrier_ends_earlier_calls(ranks):
    def body(rank):
        got = [torch.zeros(1), torch.zeros(1)]
        dist.all_gather(got, torch.tensor([rank + 1.0]), async_op=True)
        dist.barrier(async_op=True).wait()
        assert [part.item() for part in got] == [1, 2]

    ranks(2, body)


def test_a_freed_storage_is_refused(ranks):
    def body(rank):
        view = torch.ones(1 << 16)[4096:]
        view.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            dist.all_reduce(view)
        dist.barrier()

    ranks(2, body)
