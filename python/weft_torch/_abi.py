"""weft.h, for ctypes."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from ._errors import MismatchError, RankError, WeftError

VERSION = 1

BLOCK, START = range(2)
SUM, PROD, MIN, MAX, AVG, AND, OR, XOR = range(8)
INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64 = range(8)
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(8, 12)
FLOAT8_E4M3, FLOAT8_E5M2, COMPLEX64, COMPLEX128, BOOL = range(12, 17)
ERR_MISMATCH, ERR_RANK = -3, -4
STORE_MISSING, STORE_FAILED = -1, -2

# Python handles signals only between calls, so no wait is longer than this many seconds.
SLICE = 0.05

StoreFunction = ctypes.CFUNCTYPE(c_int64, c_void_p, c_char_p, c_void_p, c_size_t)


class Store(ctypes.Structure):
    _fields_ = (("user", c_void_p), ("set", StoreFunction), ("get", StoreFunction))


class Config(ctypes.Structure):
    _fields_ = (
        ("rank", c_int),
        ("size", c_int),
        ("address", c_char_p),
        ("store", POINTER(Store)),
        ("settings", POINTER(c_char_p)),
    )


class Block(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_size_t))


_ONE_BUFFER = (c_int64, c_void_p, c_size_t, c_int)
_TWO_BUFFERS = (c_int64, c_void_p, c_void_p, c_size_t, c_int)

# The arguments of the functions that return a weft_result.
_ARGUMENTS = {
    "join": (POINTER(Config), POINTER(c_int64), c_int),
    "wait": (c_int64, c_double),
    "cancel": (c_int64,),
    "abort": (c_int64, c_char_p),
    "close": (c_int64,),
    "barrier": (c_int64, c_int),
    "all_reduce": (*_TWO_BUFFERS, c_int, c_int),
    "reduce_scatter": (*_TWO_BUFFERS, c_int, c_int),
    "reduce": (*_TWO_BUFFERS, c_int, c_int, c_int),
    "all_gather": (*_TWO_BUFFERS, c_int),
    "gather": (*_TWO_BUFFERS, c_int, c_int),
    "scatter": (*_TWO_BUFFERS, c_int, c_int),
    "all_to_all_v": (c_int64, POINTER(Block), POINTER(Block), c_int, c_int),
    "all_gather_v": (c_int64, POINTER(Block), c_void_p, c_size_t, c_int, c_int),
    "reduce_scatter_v": (c_int64, c_void_p, POINTER(Block), c_size_t, c_int, c_int, c_int),
    "broadcast": (*_ONE_BUFFER, c_int, c_int),
    "send": (*_ONE_BUFFER, c_int, c_int),
    "recv": (*_ONE_BUFFER, c_int, c_int),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the library on first use, so that a parent can still fork its ranks."""
    named = os.environ.get("WEFT_LIBRARY")
    path = named or str(Path(__file__).with_name("libweft.so"))
    source = f"WEFT_LIBRARY={named!r}" if named else "the bundled library"
    try:
        lib = ctypes.CDLL(path)
        version = lib.weft_abi_version()
    except (OSError, AttributeError) as error:
        raise WeftError(
            f"weft: cannot load {source}: {error}; install the weft-torch wheel, or set "
            "WEFT_LIBRARY to the output of `go build -buildmode=c-shared ./cmd/libweft`"
        ) from None
    if version != VERSION:
        raise WeftError(f"weft: {source} has ABI version {version}; weft_torch needs {VERSION}")
    lib.weft_last_error.restype = c_char_p
    for name, arguments in _ARGUMENTS.items():
        function = getattr(lib, "weft_" + name)
        function.argtypes, function.restype = arguments, c_int64
    return lib


def last_error(code: int) -> WeftError:
    """Returns the exception for the call that this thread has just made."""
    text = library().weft_last_error().decode(errors="replace")
    if code == ERR_RANK:
        error = RankError(text)
        error.rank = library().weft_last_error_rank()
        return error
    return MismatchError(text) if code == ERR_MISMATCH else WeftError(text)
