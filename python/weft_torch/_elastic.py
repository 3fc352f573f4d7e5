"""Changes the default group's members while the job runs."""

import contextlib
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import _interrupt
from ._backend import backend_of
from ._errors import WeftError
from ._extension import extension


class _NoStore(dist.Store):
    """Stands for the store that a changing group lacks, so that nothing waits on one."""

    def clone(self) -> "_NoStore":
        return self

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise dist.DistStoreError(
            "weft: after weft_torch.join, shrink or grow the ranks share no store, which other"
            " back ends need; make every group weft's"
        )

    set = get = add = wait = check = compare_set = _refuse


_NO_STORE = _NoStore()


def join(
    timeout: timedelta = dist.default_pg_timeout,
    *,
    newcomer: bool = False,
    device_id: torch.device | None = None,
) -> dist.ProcessGroup:
    """Makes the default group, in place of ``init_process_group``, and returns it.

    The ranks meet as weft's own programs do, so the job depends on no store and on no one rank.
    A newcomer, or a process with ``WEFT_REPLACEMENT=1``, waits for a running job to ``grow``.
    """
    if dist.is_initialized():
        raise ValueError("weft: there is a default process group already; destroy it first")
    c10d._check_valid_timeout(timeout)
    _interrupt.watch()
    return _install(extension().join(None, "", 0, 0, timeout, newcomer), device_id)


def shrink(exclude: Sequence[int] = ()) -> dist.ProcessGroup:
    """Replaces the default group with one of the survivors, in their old order, and returns it.

    They all call it. It leaves out the ranks that failed, and those that any of them lists.
    Every other group is destroyed.
    """
    backend = _default_backend()
    for group in reversed(list(c10d._world.pg_map)):
        if group != dist.group.WORLD:  # a survivor may be waiting for this rank there
            c10d._abort_process_group(group)
    return _replace(backend.survivors(list(exclude)))


def grow(count: int, timeout: timedelta = timedelta(minutes=1)) -> dist.ProcessGroup:
    """Replaces the default group with one of its ranks and then newcomers, and returns it.

    Every rank calls it, and lost ones are left out. Every other group is destroyed. If too few
    newcomers come in time, it raises ``WeftError`` and the groups stay as they were.
    """
    c10d._check_valid_timeout(timeout)
    return _replace(_default_backend().grow(count, timeout))


def waiting() -> int:
    """Returns how many newcomers this rank knows to be waiting. It does not block."""
    return int(_default_backend().waiting())


def member_id(rank: int | None = None) -> int:
    """Returns the number of the process behind a rank, or of this one. It never changes."""
    return int(_default_backend().member_id(dist.get_rank() if rank is None else rank))


def failure(group: dist.ProcessGroup | None = None) -> WeftError | None:
    """Returns the ``RankError`` or ``MismatchError`` that has broken a group. It does not block."""
    backend = backend_of(group or c10d._get_default_group())
    if backend is None:
        raise ValueError("weft: the group has no weft back end")
    error: WeftError | None = backend.failure()
    return error


def _default_backend() -> Any:
    group = c10d._get_default_group()
    backend = backend_of(group)
    if backend is None or {group._get_backend(d).name() for d in group._device_types} != {"weft"}:
        raise ValueError(
            f"weft: only a default group that is all weft's can change, not {dist.get_backend()!r}"
        )
    return backend


def _replace(backend: Any) -> dist.ProcessGroup:
    device_id = c10d._get_default_group().bound_device_id
    while dist.is_initialized():  # a subgroup's error leaves the groups before it
        with contextlib.suppress(WeftError):  # the old groups are given up
            dist.destroy_process_group()
    return _install(backend, device_id)


def _install(backend: Any, device_id: torch.device | None) -> dist.ProcessGroup:
    level, hook = dist.get_debug_level(), sys.excepthook
    if level == dist.DebugLevel.DETAIL:  # whose checks need a store that the ranks share
        dist.set_debug_level(dist.DebugLevel.INFO)
    try:
        dist.init_process_group(
            "weft",
            store=_NO_STORE,
            rank=backend.rank(),
            world_size=backend.size(),
            timeout=backend.options._timeout,
            pg_options=backend,
            device_id=device_id,
        )
    finally:
        dist.set_debug_level(level)
        sys.excepthook = hook  # or each group would add its rank to every line of a traceback
    return c10d._get_default_group()
