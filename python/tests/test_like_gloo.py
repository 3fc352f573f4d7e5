"""Corners that programs written for Gloo rely on, and that PyTorch's suite leaves out."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from weft_torch import MismatchError, RankError, WeftError
from weft_torch._backend import backend_of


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


def test_a_send_times_out_only_while_it_is_waited_for(ranks):
    def body(rank):
        x = torch.full((1 << 19,), float(rank))
        dist.group.WORLD._get_backend(x.device).set_timeout(timedelta(seconds=0.3))
        if rank == 0:
            work = dist.isend(x, 1)
            time.sleep(1.5)
            work.wait(timedelta(seconds=60))
        else:
            time.sleep(3)
            dist.recv(x, 0)
        assert not x.any()

    ranks(2, body)


def test_a_death_ends_a_send_that_nobody_waits_for(ranks):
    def body(rank):
        store = dist.group.WORLD.get_group_store()
        if rank == 1:
            store.wait(["sent"])
            os.kill(os.getpid(), signal.SIGKILL)
        future = dist.isend(torch.ones(1 << 19), 1).get_future()
        store.set("sent", "")
        with pytest.raises(RuntimeError, match="rank 1"):
            future.wait()

    ranks(2, body, killed=[1])


def chained(rank, count, chain):
    """Rank 0 gives the futures of so many calls their callbacks before any of them ends."""
    store, tensors = dist.group.WORLD.get_group_store(), [torch.ones(1) for _ in range(count)]
    if rank == 1:
        store.wait(["chained"], timedelta(seconds=60))
        for tensor in tensors:
            dist.all_reduce(tensor)
        return store.wait(["done"], timedelta(seconds=60))
    ends = chain([dist.all_reduce(t, async_op=True).get_future() for t in tensors])
    store.set("chained", "")
    torch.futures.wait_all(ends)
    return store.set("done", "")


def test_a_callback_may_wait_for_a_later_future(ranks):
    def body(rank):
        def chain(futures):
            ends = [futures[0].then(lambda _: seen.append(futures[2].wait()[0].item()))]
            ends += [futures[i].then(lambda _, i=i: seen.append(f"callback {i}")) for i in (1, 2)]
            return ends

        seen = []
        chained(rank, 3, chain)
        if rank == 0:
            assert seen == [2, "callback 1", "callback 2"]

    ranks(2, body)


def test_a_callback_that_waits_for_a_later_callback_times_out(ranks):
    def chain(futures):
        later = futures[1].then(lambda _: None)
        return [futures[0].then(lambda _: later.wait())]

    def body(rank):
        chained(rank, 2, chain)
        with pytest.raises(RankError, match="callback did not return"):
            dist.barrier()

    ranks(2, body, env={"WEFT_TIMEOUT": "3s"}, timeout=3600)


def test_each_callback_has_the_whole_timeout(ranks):
    def chain(futures):
        backend_of(dist.group.WORLD).set_timeout(timedelta(seconds=2))  # the calls keep theirs
        return [future.then(lambda _: time.sleep(0.8)) for future in futures]

    def body(rank):
        chained(rank, 6, chain)
        dist.barrier()

    ranks(2, body)


def test_all_reduce_of_sparse_scalars(ranks):
    def body(rank):
        for value, want in [(rank + 1.0, 3), (5.0 * rank, 5), (0.0, 0)]:
            x = torch.tensor(value).to_sparse()
            dist.all_reduce(x)
            assert x.to_dense().tolist() == want

    ranks(2, body)


def test_all_reduce_of_an_expanded_tensor(ranks):
    def body(rank):
        base = torch.arange(4.0) + rank
        x = base[::2].expand(3, 2)
        dist.all_reduce(x)
        assert x.tolist() == [[1, 5]] * 3
        assert base.tolist() == [1, 1 + rank, 5, 3 + rank]

    ranks(2, body)


@pytest.mark.parametrize("other", [torch.ones(3, 1).expand(3, 3), torch.ones(3)])
def test_ranks_must_expand_the_same_dimensions(ranks, other):
    def body(rank):
        with pytest.raises(MismatchError, match="expanded in dimension 0"):
            dist.all_reduce(other if rank else torch.ones(1, 3).expand(3, 3))

    ranks(2, body)
