"""Fits PyTorch's coalescing, which is made for NCCL, to a back end that has CPU tensors too."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def is_batching(device_type: str) -> bool:
    """Answers supports_coalescing: is batch_isend_irecv asking, for tensors on such a device?

    PyTorch does not say for which device it asks, and CPU tensors must keep a Work each.
    """
    try:
        caller = sys._getframe(1)
    except ValueError:  # a thread of PyTorch's C++
        return False
    ops = caller.f_locals.get("p2p_op_list", ())
    return any(op.tensor.device.type == device_type for op in ops)


@functools.cache
def guard_blocks(backend_of: Callable[[dist.ProcessGroup], Any]) -> None:
    """Ends a weft group's block on an exception. PyTorch leaves it open, and skips later calls."""
    unguarded = c10d._coalescing_manager

    @contextlib.contextmanager
    @functools.wraps(unguarded)
    def guarded(group: Any = None, *args: Any, **kwargs: Any) -> Iterator[Any]:
        group = group or c10d._get_default_group()
        try:
            with unguarded(group, *args, **kwargs) as block:
                yield block
        except BaseException:
            if backend := backend_of(group):
                backend.cancel_coalescing()
                c10d._world.pg_coalesce_state.pop(group, None)
            raise

    for module in (c10d, dist):
        vars(module)["_coalescing_manager"] = guarded
