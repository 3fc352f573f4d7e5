"""The exceptions. Their text is the library's."""

from typing import TYPE_CHECKING

import torch.distributed as dist

# This module loads with torch, even with one built without torch.distributed.
if TYPE_CHECKING or not dist.is_available():  # noqa: SIM108
    _Base = RuntimeError
else:
    _Base = dist.DistBackendError


class WeftError(_Base):
    """A call failed. It is a ``DistBackendError``, and so a ``RuntimeError``."""

    __module__ = "weft_torch"


class MismatchError(WeftError):
    """Ranks made different calls."""

    __module__ = "weft_torch"


class RankError(WeftError):
    """Another rank died, froze or gave up. ``rank`` is its number in the group."""

    __module__ = "weft_torch"
    rank: int
