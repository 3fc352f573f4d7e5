"""Makes a group's back end, and does for it what needs PyTorch's Python side."""

import contextlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import _coalescing, _interrupt, _monitor
from ._errors import WeftError
from ._extension import extension

# By name: the groups that PyTorch is still making, and the flight recorder's hooks.
_unfinished: dict[str, dist.ProcessGroup] = {}
_recorders: dict[str, Any] = {}


def create(request: Any, options: object) -> Any:
    """Answers init_process_group and new_group. The options may be a back end to use."""
    _interrupt.watch()
    _coalescing.guard_blocks(backend_of)
    _monitor.allow_barrier(backend_of)
    ranks = request.global_ranks_in_group
    if isinstance(options, extension().Backend):
        backend = options
    elif ranks and (parent := backend_of(c10d._get_default_group())):
        backend = parent.subgroup(ranks, request.timeout)
    else:
        backend = _join(request.store, request.group_rank, request.group_size, request.timeout)
    backend.set_group_name(request.group_id)  # the wrapper for debugging does not pass it on
    if group := getattr(request, "process_group", None):
        _unfinished[request.group_id] = group
    return backend


def backend_of(group: dist.ProcessGroup) -> Any:
    """Returns the group's weft back end, or None."""
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, extension().Backend):
            return backend
    return None


def _join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    backend = extension().join(store, _address(store), rank, size, timeout, False)
    if (backend.rank(), backend.size()) != (rank, size):
        backend.abort()
        raise WeftError(
            "weft: under WEFT_REPLACEMENT, the job gives this process its rank; call"
            " weft_torch.join() in place of init_process_group"
        )
    return backend


def _address(store: dist.Store) -> str:
    """Returns where the store listens, which shows the network that the job is on."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return ""
    return f"[{store.host}]:{store.port}" if ":" in store.host else f"{store.host}:{store.port}"


def _named(name: str) -> list[dist.ProcessGroup]:
    return [group for group, its_name in c10d._world.pg_names.items() if its_name == name]


# The extension calls the rest.


def record(name: str) -> None:
    """Attaches the flight recorder, if it is asked for: it costs more than a small call."""
    hook = getattr(torch._C._distributed_c10d, "FlightRecorderHook", None)
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    groups = [_unfinished.pop(name)] if name in _unfinished else _named(name)
    if groups and hook and size and size != "0" and name not in _recorders:
        _recorders[name] = hook.attach(groups[0])


def stop_recording(name: str) -> None:
    _unfinished.pop(name, None)
    _recorders.pop(name, None)


def forget(name: str) -> None:
    """Finishes a destroy_process_group that an exception is about to cut short."""
    for group in _named(name):
        with contextlib.suppress(WeftError):  # of another group; the first one is raised
            dist.destroy_process_group(group)
