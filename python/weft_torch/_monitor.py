"""Opens dist.monitored_barrier to weft where PyTorch keeps it for Gloo, as it does before 2.14."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


@functools.cache
def allow_barrier(backend_of: Callable[[dist.ProcessGroup], Any]) -> None:
    if torch.__version__ >= "2.14":
        return
    for_gloo = c10d.monitored_barrier

    @functools.wraps(for_gloo)
    def barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        chosen: Any = group or c10d._get_default_group()
        if c10d._rank_not_in_group(group) or not backend_of(chosen):
            return for_gloo(group, timeout, wait_all_ranks)
        if timeout is None:
            timeout = c10d.default_pg_timeout
        elif isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        return chosen.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    for module in (c10d, dist):
        vars(module)["monitored_barrier"] = barrier
