"""Joins a communicator through one of PyTorch's stores."""

import ctypes
import os
from datetime import timedelta

import torch.distributed as dist

from . import _abi


class _StoreFunctions:
    """A weft_store over a PyTorch store. The library calls it on threads of its own."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self.failure: Exception | None = None
        self.table = _abi.Store(None, _abi.StoreFunction(self._set), _abi.StoreFunction(self._get))

    def _set(self, _: int, key: bytes, value: int, size: int) -> int:
        try:
            self._store.set(key.decode(), ctypes.string_at(value, size))  # type: ignore[arg-type]
        except Exception as error:
            self.failure = error
            return _abi.STORE_FAILED
        return 0

    def _get(self, _: int, key: bytes, value: int, capacity: int) -> int:
        try:
            if not self._store.check([key.decode()]):
                return _abi.STORE_MISSING
            found = self._store.get(key.decode())
        except Exception as error:
            self.failure = error
            return _abi.STORE_FAILED
        ctypes.memmove(value, found, min(len(found), capacity))
        return len(found)


def _address(store: dist.Store) -> bytes | None:
    """Returns where the store listens, which shows the network that the job is on."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return None
    host = f"[{store.host}]" if ":" in store.host else store.host
    return f"{host}:{store.port}".encode()


# What the library may still use of a join that was interrupted.
_unfinished: list[object] = []


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> int:
    """Returns the handle of a new communicator."""
    lib = _abi.library()
    functions, comm, settings = _StoreFunctions(store), ctypes.c_int64(), (ctypes.c_char_p * 2)()
    if not os.environ.get("WEFT_TIMEOUT"):
        settings[0] = f"WEFT_TIMEOUT={timeout.total_seconds():f}s".encode()
    config = _abi.Config(rank, size, None, None, settings)
    if size > 1:  # with these, one rank would listen for newcomers, which PyTorch cannot take
        config.address, config.store = _address(store), ctypes.pointer(functions.table)

    lent, result = (functions, comm), 0
    _unfinished.append(lent)
    try:
        result = lib.weft_join(config, comm, _abi.START)
        while result > 0:
            result = lib.weft_wait(result, _abi.SLICE)
    except BaseException:
        lib.weft_cancel(result)
        lib.weft_wait(result, 2.0)
        lib.weft_close(comm)
        raise
    _unfinished.remove(lent)
    if result < 0:
        raise _abi.last_error(result) from functions.failure
    return comm.value
