"""Loads the C++ extension and the library, once it is sure that they fit."""

import atexit
import functools
import importlib.util
import os
import sys
from typing import Any

import torch

from ._build import PACKAGE, file_name
from ._errors import WeftError


@functools.cache
def _module() -> Any:
    path = PACKAGE / file_name()
    try:
        if not path.exists():
            others = ", ".join(sorted(found.name for found in PACKAGE.glob("_C.*"))) or "none"
            raise ImportError(f"it needs {path.name}, and has {others}")
        spec = importlib.util.spec_from_file_location("weft_torch._C", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise WeftError(
            f"weft: weft_torch is not built for PyTorch {torch.__version__}: {error}. Run"
            f" `{sys.executable} -m weft_torch.rebuild`, which needs a C++ compiler, or install"
            " a wheel that was built with this PyTorch"
        ) from None
    # A rank that just exits would look dead to peers that are still in the last call.
    atexit.register(_close_at_exit, module)
    return module


def _close_at_exit(module: Any) -> None:
    for error in module.close_all():
        print(f"{type(error).__name__} at exit: {error}", file=sys.stderr)


def extension() -> Any:
    """Returns the module of csrc/module.cpp. After this, a forked child cannot use weft."""
    named = os.environ.get("WEFT_LIBRARY")
    if cause := _module().load_library(named or str(PACKAGE / "libweft.so")):
        source = f"WEFT_LIBRARY={named!r}" if named else "the bundled library"
        raise WeftError(
            f"weft: cannot load {source}: {cause}; install the weft-torch wheel, or set "
            "WEFT_LIBRARY to the output of `go build -buildmode=c-shared ./cmd/libweft`"
        )
    return _module()
