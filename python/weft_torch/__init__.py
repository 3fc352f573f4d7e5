"""The weft back end for torch.distributed: ``init_process_group("weft")``."""

from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

__version__ = "0.2.0"
__all__ = ["MismatchError", "RankError", "WeftError", "register"]


def _create_group(store: "Store", rank: int, size: int, timeout: timedelta) -> "ProcessGroup":
    from ._group import WeftGroup

    return WeftGroup(store, rank, size, timeout)


def register() -> None:
    """Makes the back end known to PyTorch. Importing either package does this."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("weft", _create_group, devices=["cpu", "cuda"])


# Importing torch calls register through the entry point, so it must exist by then.
register()

from ._errors import MismatchError, RankError, WeftError  # noqa: E402
