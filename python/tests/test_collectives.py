import functools
import gc
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.bool, torch.complex64, torch.uint32, torch.float8_e4m3fn]

ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def values(seed, *shape, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 5, shape, generator=generator).to(dtype).to(device)


def strided(tensor):
    """Returns the same values with gaps between them."""
    wide = torch.empty(*tensor.shape, 2, dtype=tensor.dtype, device=tensor.device)
    return wide[..., 0].copy_(tensor)


def same(got, want):
    assert got.dtype == want.dtype
    assert got.tolist() == want.tolist()


def finish(work):
    if work is not None:
        assert work.wait()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            work.wait(timedelta(seconds=60))
        assert work.is_completed()


FORMS = [(layout, wait) for layout in (torch.clone, strided) for wait in (False, True)]


@pytest.mark.parametrize("n", [1, 2, 3])
def test_reductions(ranks, device, n):
    def check(rank, op, combine, dtype):
        make = functools.partial(values, dtype=dtype, device=device)
        inputs = [make(r, 2 * n, 3) for r in range(n)]
        want = combine([t.cpu() for t in inputs])
        for layout, async_op in FORMS:
            tensor = layout(inputs[rank])
            finish(dist.all_reduce(tensor, op, async_op=async_op))
            same(tensor, want)

            tensor = layout(inputs[rank])
            if not dtype.is_complex:
                finish(dist.reduce(tensor, n - 1, op, async_op=async_op))
                same(tensor, want if rank == n - 1 else inputs[rank])

            part = layout(make(9, 2, 3))
            finish(dist.reduce_scatter_tensor(part, layout(inputs[rank]), op, async_op=async_op))
            same(part, want.chunk(n)[rank])

            part, parts = layout(make(9, 2, 3)), list(layout(inputs[rank]).chunk(n))
            finish(dist.reduce_scatter(part, parts, op, async_op=async_op))
            same(part, want.chunk(n)[rank])

            rows = [0] * (n - 2) + [1, 2 * n - 1] if n > 1 else [2]
            part, parts = layout(make(9, rows[rank], 3)), list(layout(inputs[rank]).split(rows))
            finish(dist.reduce_scatter(part, parts, op, async_op=async_op))
            same(part, want.split(rows)[rank])

    def body(rank):
        for dtype in [*INTEGERS, torch.bool]:
            for op, f in (ARITHMETIC | BITWISE).items():
                check(rank, op, functools.partial(functools.reduce, f), dtype)
        for dtype in FLOATS:
            for op, f in ARITHMETIC.items():
                check(rank, op, functools.partial(functools.reduce, f), dtype)
            check(rank, ReduceOp.AVG, lambda ts: sum(ts) / n, dtype)
        check(rank, dist._make_nccl_premul_sum(0.5), lambda ts: sum(ts) / 2, torch.float32)
        check(rank, ReduceOp.SUM, sum, torch.complex64)

    ranks(n, body)


@pytest.mark.parametrize(("n", "transport"), [(1, ""), (2, "socket"), (3, "shm")])
def test_moves(ranks, device, n, transport):
    def check(rank, dtype, layout, async_op):
        def make(seed, rows=2):
            return layout(values(seed, rows, 3, dtype=dtype, device=device))

        def each_same(got, want):
            for a, b in zip(got, want, strict=True):
                same(a, b)

        root, everyone = n - 1, range(n)
        tensor = make(rank)
        finish(dist.broadcast(tensor, root, async_op=async_op))
        same(tensor, make(root))

        whole = make(99, 2 * n)
        finish(dist.all_gather_into_tensor(whole, make(rank), async_op=async_op))
        each_same(whole.chunk(n), map(make, everyone))

        for rows in ([2] * n, list(everyone)):
            parts = [make(99, rows[r]) for r in everyone]
            finish(dist.all_gather(parts, make(rank, rows[rank]), async_op=async_op))
            each_same(parts, map(make, everyone, rows))

        parts = [make(99) for _ in everyone] if rank == root else None
        finish(dist.gather(make(rank), parts, root, async_op=async_op))
        finish(dist.scatter(tensor, parts, root, async_op=async_op))
        same(tensor, make(rank))

        parts = [make(99, r + rank) for r in everyone]
        sent = [make(10 * rank + r, r + rank) for r in everyone]
        finish(dist.all_to_all(parts, sent, async_op=async_op))
        each_same(parts, [make(10 * r + rank, r + rank) for r in everyone])

        finish(dist.all_to_all_single(whole, make(rank, 2 * n), async_op=async_op))
        each_same(whole.chunk(n), [make(r, 2 * n).chunk(n)[rank] for r in everyone])

        whole, rows = make(99, n * rank), list(everyone)
        finish(dist.all_to_all_single(whole, make(0, sum(rows)), [rank] * n, rows, None, async_op))
        each_same(whole.split([rank] * n), [make(0, sum(rows)).split(rows)[rank]] * n)

        finish(dist.barrier(async_op=async_op))

    def body(rank):
        for dtype in INTEGERS + FLOATS + OTHERS:
            for layout, async_op in FORMS:
                check(rank, dtype, layout, async_op)

    ranks(n, body, env={"WEFT_TRANSPORT": transport})


def test_odd_tensors(ranks):
    def body(rank):
        scalar, empty = torch.tensor(rank + 1.0), torch.empty(0, 3)
        learnt = torch.nn.Parameter(torch.ones(3, 2).t())
        conjugate = torch.tensor([1 + 2j]).conj()
        with torch.inference_mode():
            inferred = torch.ones(3, 2).t()
        for tensor in (scalar, empty, learnt, inferred):
            dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert (scalar.item(), learnt.sum().item(), inferred.sum().item()) == (3, 12, 12)

        both = torch.empty(2, dtype=torch.complex64)
        dist.group.WORLD._allgather_base(both, conjugate).wait()
        assert both.tolist() == [1 - 2j] * 2

        sparse = torch.sparse_coo_tensor([[0, 3, 3][rank:]], [1.0, 2.0, 4.0][rank:], (5,))
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [1, 0, 0, 12, 0]

        shared = torch.arange(4.0) + 10 * rank
        dist.all_to_all_single(shared, shared)
        assert shared.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]

        part = torch.empty(rank + 1)
        dist.reduce_scatter(part, [torch.ones(1), torch.ones(2)])
        assert part.tolist() == [2] * (rank + 1)

    ranks(2, body)


def test_point_to_point(ranks, device):
    def body(rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        for size, tag in [(1, 0), (1 << 20, 0), (5, 7)]:
            mine = torch.full((size,), rank, device=device)
            got = strided(mine)
            ops = [
                dist.P2POp(dist.isend, mine, after, tag=tag),
                dist.P2POp(dist.irecv, got, before, tag=tag),
            ]
            for work in dist.batch_isend_irecv(ops):
                work.get_future().wait()
            assert got.unique().tolist() == [before]
        if rank == 0:
            dist.send_object_list([{"a": 1}], 2)
        if rank == 2:
            objects = [None]
            dist.recv_object_list(objects, 0)
            assert objects == [{"a": 1}]

    ranks(3, body)


def test_tags_and_any_source(ranks):
    def body(rank):
        if rank > 0:
            sent = [dist.isend(torch.full((1 << 19,), 10 * rank + t), 0, tag=t) for t in (7, 0, 3)]
            return [finish(work) for work in sent]
        got, seen = strided(torch.zeros(1 << 19, dtype=torch.int64)), []
        for source, tag in [(1, 0), (1, 3), (None, 0), (None, 3), (2, 7), (None, 7)]:
            seen.append((dist.recv(got, source, tag=tag), got.unique().item()))
        return seen

    assert ranks(3, body)[0] == [(1, 10), (1, 13), (2, 20), (2, 23), (2, 27), (1, 17)]


def test_overlapping_tensors(ranks, device):
    def body(rank):
        world, whole = dist.group.WORLD, torch.arange(4.0, device=device) + 10 * rank
        dist.all_gather_into_tensor(whole, whole[1:3])
        assert whole.tolist() == [1, 2, 11, 12]
        dist.reduce_scatter_tensor(whole[1:3], whole)
        assert whole[1:3].tolist() == [[2, 4], [22, 24]][rank]
        whole.fill_(1)
        world.allreduce_coalesced([whole, whole]).wait()
        assert whole.tolist() == [2] * 4

    ranks(2, body)


def test_objects_and_groups(ranks):
    def body(rank):
        everyone = [None] * 3
        dist.all_gather_object(everyone, "x" * rank)
        assert everyone == ["", "x", "xx"]
        gathered, mine = [None] * 3 if rank == 1 else None, [None]
        dist.gather_object({rank}, gathered, 1)
        dist.scatter_object_list(mine, gathered, 1)
        assert mine == [{rank}]
        dist.broadcast_object_list(mine, 2)
        assert mine == [{2}]

        ends, gloo = dist.new_group([0, 2]), dist.new_group(backend="gloo")
        tensor = torch.tensor([rank + 1])
        if rank != 1:
            assert dist.get_backend(ends) == "weft"
            dist.all_reduce(tensor, group=ends)
            dist.destroy_process_group(ends)
        dist.all_reduce(tensor, group=gloo)
        dist.all_reduce(tensor)
        assert tensor.item() == 30

    ranks(3, body)


def test_functional_and_coalesced(ranks, device):
    def body(rank):
        world, x = dist.group.WORLD, torch.arange(2.0, device=device) + rank
        lazy = functional.all_reduce(x, "sum", world)
        dist.all_reduce(lazy)
        assert lazy.tolist() == [2, 6]
        assert functional.all_gather_tensor(x, 0, world).tolist() == [0, 1, 1, 2]
        assert functional.reduce_scatter_tensor(x, "avg", 0, world).tolist() == [rank + 0.5]
        assert functional.all_to_all_single(x, None, None, world).tolist() == [rank, rank + 1]
        assert functional.broadcast(x, 1, world).tolist() == [1, 2]

        a, b = x.clone(), strided(x.long())
        with dist._coalescing_manager(device=x.device, async_ops=True) as batch:
            dist.all_reduce(a)
            dist.all_reduce(b)
        batch.wait()
        assert a.tolist() == b.tolist() == [1, 3]

    ranks(2, body)


def test_async_calls_run_in_the_background(ranks):
    def body(rank):
        store = dist.group.WORLD.get_group_store()
        tensors = [torch.full((1 << 18,), float(i)) for i in range(8)]
        if rank == 0:
            works = [dist.all_reduce(t, async_op=True) for t in tensors]
            assert not works[0].is_completed()
            store.set("started", "")
            store.wait(["finished"])  # which needs this rank's calls, unattended
            for work in reversed(works):
                work.wait()
        else:
            store.wait(["started"])
            for t in tensors:
                dist.all_reduce(t)
            store.set("finished", "")
        assert [t.unique().item() for t in tensors] == [2 * i for i in range(8)]

    ranks(2, body)


def test_dropped_calls_finish_and_free_their_tensors(ranks):
    def body(rank):
        kept, dropped = torch.ones(3, 2).t(), torch.ones(1 << 20)
        alive = weakref.ref(dropped)
        dist.all_reduce(kept, async_op=True)
        dist.all_reduce(dropped, async_op=True)
        del dropped
        dist.barrier()
        gc.collect()
        assert kept.unique().item() == 2
        assert alive() is None

    ranks(2, body)


def test_callback_may_wait_for_another_call(ranks):
    def body(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        store = dist.group.WORLD.get_group_store()
        if rank == 1:
            store.wait(["chained"])
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        store.set("chained", "")
        assert future.wait().item() == 4

    ranks(2, body)


def test_a_call_sees_the_result_of_an_earlier_async_one(ranks, device):
    def body(rank):
        whole = torch.ones(4, 4, device=device)
        strided = whole.t()
        for tensors in [strided] * 3, [strided, whole, strided], [whole, strided, whole]:
            whole.fill_(1)
            *early, last = tensors
            works = [dist.all_reduce(tensor, async_op=True) for tensor in early]
            dist.all_reduce(last)
            for work in works:
                work.wait()
            assert whole.unique().tolist() == [8]

    ranks(2, body)


def test_premul_sum_scales_the_result_of_an_earlier_async_call(ranks):
    def body(rank):
        store, triple = dist.group.WORLD.get_group_store(), dist._make_nccl_premul_sum(3.0)
        got = {}
        for name, call in {
            "all_reduce": lambda x, _: dist.all_reduce(x, triple),
            "reduce": lambda x, _: dist.reduce(x, 0, triple),
            "reduce_scatter": lambda x, part: dist.reduce_scatter_tensor(part, x, triple),
        }.items():
            x, part = torch.ones(2), torch.ones(1)
            if rank == 1:  # so that rank 0's first call is still open at its second
                store.wait([name])
                time.sleep(0.1)
            else:
                store.set(name, "")
            work = dist.all_reduce(x, async_op=True)
            call(x, part)
            work.wait()
            got[name] = (part if name == "reduce_scatter" else x)[0].item()
        return got

    assert ranks(2, body)[0] == {"all_reduce": 12, "reduce": 12, "reduce_scatter": 12}


def test_flushing_subnormals_changes_no_sum(ranks, tmp_path):
    def body(rank):
        tiny = torch.full((4,), rank + 1, dtype=torch.int32).view(torch.float32)
        blocking, started, sparse = tiny.clone(), tiny.clone(), tiny.to_sparse().coalesce()
        assert torch.set_flush_denormal(True)  # before the library makes its threads
        dist.init_process_group("weft", store, world_size=2, rank=rank)
        dist.all_reduce(blocking)
        dist.all_reduce(started, async_op=True).wait()
        dist.all_reduce(sparse)
        assert not (tiny * 2).view(torch.int32).any(), "the mode has changed"
        return [t.view(torch.int32).tolist() for t in (blocking, started, sparse.values())]

    store = f"file://{tmp_path}/store"
    assert ranks(2, body, backend=None) == [[[3] * 4] * 3] * 2
