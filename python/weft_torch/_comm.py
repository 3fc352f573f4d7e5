"""A communicator's life: blocking in it, interrupting it and closing it."""

import atexit
import math
import os
import sys
import time
from collections.abc import Callable

from . import _abi, _interrupt
from ._errors import WeftError
from ._work import Tracker


class Comm:
    def __init__(self, handle: int, rank: int, size: int) -> None:
        self.lib = _abi.library()
        self.handle, self.rank, self.size = handle, rank, size
        self.tracker = Tracker()
        self._pid = os.getpid()
        self._closed = False
        self._blocked_since = math.inf
        # Blocking in the library is fastest, but only the watcher can interrupt it.
        self.may_block = _interrupt.watch(self._interrupt)
        # A rank that just exits would look dead to peers that are still in the last call.
        atexit.register(self._close_at_exit)

    def block(self, function: Callable[..., int], *arguments: object) -> None:
        self._blocked_since = time.time()
        try:
            result = function(self.handle, *arguments, _abi.BLOCK)
        finally:
            self._blocked_since = math.inf
        if result:
            raise _abi.last_error(result)

    def _interrupt(self, pressed: float) -> None:
        # C++ waits for a future, as DDP does, without looking for signals.
        awaited = [work.began for work in self.tracker.running() if work.has_future()]
        if min([self._blocked_since, *awaited]) < pressed:
            self.abort("interrupted by Ctrl-C")

    def abort(self, cause: str) -> None:
        self.lib.weft_abort(self.handle, cause.encode())

    def close(self, grace: float = 0) -> None:
        """Gives open calls that many seconds, then fails them. A forked child does nothing.

        Raises what only closing finds: last calls that differed, or a send that was lost.
        """
        if os.getpid() != self._pid or self._closed:
            return
        self._closed = True
        try:
            self.tracker.drain(grace)
        finally:
            result = self.lib.weft_close(self.handle)
            error = _abi.last_error(result) if result else None
            self.tracker.stop()
            _interrupt.unwatch(self._interrupt)
            atexit.unregister(self._close_at_exit)
        if error:
            raise error

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except WeftError as error:
            print(f"{type(error).__name__} at exit: {error}", file=sys.stderr)
