"""PyTorch's tools see weft's calls."""

import json

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode

needs_2_14 = pytest.mark.skipif(torch.__version__ < "2.14", reason="needs PyTorch 2.14")


def test_profiler(ranks):
    def body(rank):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.broadcast(torch.ones(5), 0, async_op=True).wait()
        return [(e.name, e.input_shapes) for e in profile.function_events if "weft" in e.name]

    assert ranks(2, body) == [[("weft:all_reduce", [[2, 3]]), ("weft:broadcast", [[5]])]] * 2


def test_comm_debug_mode(ranks):
    def body(rank):
        x = torch.ones(2)
        with CommDebugMode() as mode:
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).wait()
        return mode.get_comm_counts()[torch.ops.c10d.allreduce_], x.tolist()

    assert ranks(2, body) == [(2, [4, 4])] * 2


@needs_2_14
def test_flight_recorder(ranks):
    def body(rank):
        dist.all_reduce(torch.ones(7))
        dist.broadcast(torch.ones(3), 0, dist.new_group())
        entries = json.loads(c10d._dump_fr_trace_json())["entries"]
        return [(e["process_group"][0], e["input_sizes"]) for e in entries]

    assert ranks(2, body, env={"TORCH_FR_BUFFER_SIZE": "9"}) == [[("0", [[7]]), ("1", [[3]])]] * 2


@needs_2_14
def test_nan_check(ranks):
    def body(rank):
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([torch.nan]))

    ranks(2, body, env={"TORCH_DIST_NAN_CHECK": "1"})


def test_detail_debugging_compares_shapes(ranks, tmp_path):
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("weft", f"file://{tmp_path}/store", world_size=2, rank=rank)
        dist.barrier(dist.new_group())
        with pytest.raises(RuntimeError, match="mismatch between collectives"):
            dist.all_reduce(torch.ones([(2, 3), (3, 2)][rank]))

    ranks(2, body, backend=None)


def test_fake_and_meta_tensors_send_nothing(ranks):
    import torch.distributed._tools.fake_collectives

    def body(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(3, device="meta"))
            with FakeTensorMode():
                dist.all_reduce(torch.ones(3))
        x = torch.ones(1)
        dist.all_reduce(x)
        assert x.item() == 2

    ranks(2, body)
