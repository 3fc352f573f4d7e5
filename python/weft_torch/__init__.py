"""The weft back end for torch.distributed: ``init_process_group("weft")``."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._elastic import failure, grow, join, member_id, shrink, waiting

__version__ = "0.2.0"
__all__ = [
    "MismatchError",
    "RankError",
    "WeftError",
    "failure",
    "grow",
    "join",
    "member_id",
    "register",
    "shrink",
    "waiting",
]


def __getattr__(name: str) -> object:
    """Every ``import torch`` loads this module, so the rest waits until it is used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _elastic

    return getattr(_elastic, name)


def _create_backend(request: object, options: object) -> Any:
    from ._backend import create

    return create(request, options)


def register() -> None:
    """Makes the back end known to PyTorch. Importing either package does this."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("weft", _create_backend, True, ["cpu", "cuda"])


# Importing torch calls register through the entry point, so it must exist by then.
register()

from ._errors import MismatchError, RankError, WeftError  # noqa: E402
