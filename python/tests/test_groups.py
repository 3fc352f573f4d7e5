"""Groups that come from others, or share their devices with another back end."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import weft_torch
from weft_torch import MismatchError, RankError, WeftError


def members(group=None, own=None, device="cpu"):
    got = torch.empty(dist.get_world_size(group), dtype=torch.int64, device=device)
    own = torch.tensor([dist.get_rank() if own is None else own], device=device)
    (group or dist.group.WORLD)._allgather_base(got, own).wait()
    return got.tolist()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_each_device_gets_its_own_back_end(ranks):
    def body(rank):
        for group in (dist.group.WORLD, dist.new_group()):
            names = [group._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")]
            assert names == ["weft", "gloo"]
            assert members(group) == [0, 1]
        with pytest.raises(ValueError, match="all weft's"):
            weft_torch.shrink()

    ranks(2, body, "cpu:weft,cuda:gloo")


def test_new_group_neither_joins_nor_needs_other_ranks(ranks):
    def body(rank):
        os.environ["WEFT_TRANSPORT"] = "pigeon"  # which a join would refuse
        if rank == 1:
            return
        for _ in range(2):
            group = dist.new_group([0, 2], use_local_synchronization=True)
            assert members(group) == [0, 2]

    ranks(3, body)


def test_new_group_beside_another_back_end_or_after_a_mismatch(ranks):
    def body(rank):
        first = dist.new_group(backend="weft") if dist.get_backend() == "gloo" else None
        with pytest.raises(MismatchError):
            dist.all_reduce(torch.ones(1 + rank), group=first)
        assert members(dist.new_group(backend="weft")) == [0, 1]

    ranks(2, body)
    ranks(2, body, "gloo")


def test_new_group_has_its_own_timeout(ranks):
    def body(rank):
        store = dist.group.WORLD.get_group_store()
        if rank == 0:
            with pytest.raises(WeftError, match=r"gave up after 0\.3 s"):
                dist.new_group(timeout=timedelta(seconds=0.3))
            store.set("gave up", "")
        store.wait(["gave up"])
        assert members() == [0, 1]

    ranks(2, body)


def test_split(ranks):
    """dist.split_group needs a GPU, and test_cuda.py has that. This is what it calls."""

    def body(rank):
        part = dist.group.WORLD.split_group([0, 2], group_name="ends")
        if rank == 1:
            assert part is None
            return
        got = torch.tensor([rank + 1])
        part.allreduce([got]).wait()
        assert (part.rank(), part.size(), got.item()) == (rank // 2, 2, 4)
        part.shutdown()

    ranks(3, body)


def test_shrink_group(ranks):
    def body(rank):
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(RankError):
            dist.barrier()
        group = dist.shrink_group([1], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert members(group, rank) == [0, 2]

    ranks(3, body, killed=[1])


def test_shrink_frees_survivors_that_wait_in_other_groups(ranks):
    def body(rank):
        pair = dist.new_group([1, 2])
        dist.barrier()
        assert weft_torch.failure() is None
        if rank == 0:
            die()
        with pytest.raises(RankError):
            dist.barrier(pair if rank == 2 else None)
        if rank == 1:
            assert weft_torch.failure().rank == 0
        assert weft_torch.shrink() is dist.group.WORLD
        assert (dist.get_rank(), weft_torch.member_id()) == (rank - 1, rank)
        assert members(dist.new_group(), rank) == [1, 2]
        with pytest.raises(RuntimeError, match="share no store"):
            dist.new_group(backend="gloo")

    ranks(3, body, killed=[0])


def test_grow(ranks, port):
    def body(rank):
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if rank == 0:
            weft_torch.join()
            with pytest.raises(WeftError, match="newcomers"):
                weft_torch.grow(2, timedelta(seconds=0.2))
            assert weft_torch.failure() is None
            assert members() == [0]
            dist.new_group().send([torch.ones(1)], 0, 0).wait()  # so destroying that one raises
            while not weft_torch.waiting():
                time.sleep(0.01)
            weft_torch.grow(1)
        else:
            weft_torch.join(newcomer=True)
        assert members(dist.new_group(), rank) == [0, 1]

    ranks(2, body, backend=None, env={"WEFT_TOKEN": "test"})
