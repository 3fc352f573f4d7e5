"""What only CUDA tensors have: streams, graphs and the caching allocator."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import weft_torch
from torch.distributed.device_mesh import init_device_mesh
from weft_torch import RankError

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

GPU = torch.device("cuda", 0)
COUNT = 1 << 22


def full(value):
    return torch.full((COUNT,), float(value), device=GPU)


def connect():
    """The first large call waits for the peers."""
    dist.all_reduce(full(0))
    torch.cuda.synchronize()


def test_no_call_blocks_the_host_and_wait_orders_the_current_stream(ranks):
    def body(rank):
        def calls():
            dist.all_reduce(x)
            with torch.cuda.stream(other):
                other.wait_stream(torch.cuda.default_stream())
                work = dist.all_reduce(x, async_op=True)
            work.wait()
            return work, x.clone()

        store, x, other = dist.group.WORLD.get_group_store(), full(1), torch.cuda.Stream()
        calls()  # loading a kernel would wait for the streams
        torch.cuda.synchronize()
        if rank == 1:
            store.wait(["enqueued"], timedelta(seconds=20))
        work, copy = calls()
        if rank == 0:
            assert not work.is_completed()
            store.set("enqueued", "")
        assert copy.unique().tolist() == [16]
        assert work.is_completed()

    ranks(2, body)


def test_the_allocator_keeps_an_input_that_is_dropped(ranks):
    def body(rank):
        store, got = dist.group.WORLD.get_group_store(), torch.empty(2 * COUNT, device=GPU)
        connect()
        if rank == 1:
            store.wait(["reused"])
        dist.barrier(async_op=True)  # holds the next call back on rank 0
        given = full(rank + 1)
        address, work = given.data_ptr(), dist.group.WORLD._allgather_base(got, given)
        del given
        if rank == 0:
            assert address not in [tensor.data_ptr() for tensor in [full(9) for _ in range(4)]]
            store.set("reused", "")
        work.wait()
        assert [part.unique().item() for part in got.chunk(2)] == [1, 2]

    ranks(2, body)


def test_graph(ranks):
    def body(rank):
        x, graph = full(0), torch.cuda.CUDAGraph()
        small, got = torch.zeros(4, 2, device=GPU).t(), torch.zeros(8, device=GPU)

        def calls():
            dist.all_reduce(x.add_(1))
            dist.all_reduce(small.add_(1), async_op=True).wait()
            (dist.recv if rank else dist.send)(got if rank else x[:8], 1 - rank)

        calls()
        with torch.cuda.graph(graph):
            calls()
        for want in (6, 14, 30):
            graph.replay()
            assert x.unique().tolist() == small.unique().tolist() == [want]
            assert got.unique().tolist() == [want * rank]
        dist.all_reduce(x)
        assert x.unique().tolist() == [60]

    ranks(2, body)


def test_a_ring_of_batches_needs_one_hardware_queue(ranks):
    def body(rank):
        before, after, graph = (rank - 1) % 3, (rank + 1) % 3, torch.cuda.CUDAGraph()
        mine = torch.full((16 << 20,), float(rank), device=GPU)
        got = torch.zeros_like(mine)

        def exchange():
            ops = [dist.P2POp(dist.irecv, got, before), dist.P2POp(dist.isend, mine.add_(3), after)]
            (work,) = dist.batch_isend_irecv(ops)
            work.wait()

        exchange()
        assert got.eq(before + 3).all()
        with torch.cuda.graph(graph):
            exchange()
        for added in (6, 9):
            graph.replay()
            assert got.eq(before + added).all()

    ranks(3, body, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


@pytest.mark.parametrize("way", ["asked", "next call", "destroy"])
def test_a_death_leaves_no_result_and_is_reported(ranks, way):
    def body(rank):
        store, x = dist.group.WORLD.get_group_store(), full(1)
        connect()
        if rank == 1:
            store.wait(["enqueued"])
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(x)
        store.set("enqueued", "")
        torch.cuda.synchronize()
        assert x.isnan().all()
        with pytest.raises(RankError, match="rank 1"):
            if way == "asked":
                raise weft_torch.failure()
            dist.all_reduce(x) if way == "next call" else dist.destroy_process_group()

    ranks(2, body, killed=[1])


def test_groups_of_a_bound_device(ranks, tmp_path):
    def body(rank):
        store = f"file://{tmp_path}/store"
        dist.init_process_group("weft", store, world_size=3, rank=rank, device_id=GPU)
        groups = [
            dist.new_group([0, 2]),
            dist.split_group(split_ranks=[[0, 2]]),
            init_device_mesh("cuda", (3, 1)).get_group(0),
        ]
        x = torch.ones(2, device=GPU)
        for group in groups[2 * (rank == 1) :]:
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        dist.barrier()
        assert x.tolist() == [9, 9]

    ranks(3, body, backend=None)


def test_beside_nccl(ranks):
    def body(rank):
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")  # they share a GPU
        for group in (dist.group.WORLD, dist.new_group()):
            tensors = [torch.ones(2), torch.ones(2, device=GPU)]
            with torch.autograd.profiler.profile() as profile:
                for tensor in tensors:
                    dist.all_reduce(tensor, group=group)
            names = [e.name for e in profile.function_events if e.name.endswith(":all_reduce")]
            assert names == ["weft:all_reduce", "nccl:all_reduce"]
            assert [tensor.tolist() for tensor in tensors] == [[2, 2]] * 2

    ranks(2, body, "cpu:weft,cuda:nccl")
