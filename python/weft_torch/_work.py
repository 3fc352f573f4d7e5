"""Calls in flight: their memory, their outcome and their futures."""

import math
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _abi
from ._errors import WeftError

_FOREVER = timedelta(0)


class Finished(dist.Work):
    """A blocking call that has succeeded. Like NCCL's, it has no result and no future."""

    def wait(self, timeout: timedelta = _FOREVER) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class Batch(dist.Work):
    """Several calls, waited for as one."""

    def __init__(self, parts: list[dist.Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta = _FOREVER) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)


class Running(dist.Work):
    """One PyTorch call: some requests, then steps that put the results in place."""

    def __init__(self, tracker: "Tracker", outputs: list[Tensor], in_order: bool) -> None:
        super().__init__()
        self.outputs = outputs
        self.in_order = in_order  # with the group's collectives
        self.requests: list[int] = []
        self.memory: list[Tensor] = []  # that the requests use
        self.steps: list[Callable[[], object]] = []
        self.began = time.time()
        self._tracker = tracker
        self._lock = threading.Lock()
        self._over = False
        self._error: Exception | None = None
        self._future: Future[list[Tensor]] | None = None

    def advance(self, seconds: float) -> bool:
        """Waits about that long at most, and returns whether the call is over."""
        if self._over or not self._lock.acquire(timeout=seconds):
            return self._over
        try:
            while self.requests:
                # The outcome takes the request's place in one step. The library gives it only
                # once, and Ctrl-C is raised as a plain call returns, before its result is kept.
                self.requests[:1] = map(_abi.library().weft_wait, self.requests[:1], (seconds,))
                result = self.requests[0]
                if result > 0:
                    return False
                if result < 0 and self._error is None:
                    self._error = _abi.last_error(result)
                del self.requests[0]
            self._finish()
            return True
        finally:
            self._lock.release()

    def _finish(self) -> None:
        try:
            while self.steps and self._error is None:
                # The tensors may need gradients, or have been made in inference mode.
                with torch.inference_mode():
                    self.steps[0]()
                del self.steps[0]
        except Exception as error:
            self._error = error
        self.steps.clear()
        self.memory.clear()
        self._over = True
        self._tracker.forget(self)

    def wait(self, timeout: timedelta | None = _FOREVER) -> bool:
        """Raises if the call failed. After a timeout, the call is still running."""
        deadline = time.monotonic() + timeout.total_seconds() if timeout else math.inf
        while not self.advance(max(0, min(_abi.SLICE, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise WeftError(f"weft: wait timed out after {timeout}; the call is still running")
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.advance(0)

    def is_success(self) -> bool:
        return self.advance(0) and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def has_future(self) -> bool:
        return self._future is not None

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # C++ takes an exception that is set on a future for its value, and DDP then
            # crashes. One that is raised in a callback becomes a real error.
            over: Future[None] = Future()
            self._future = over.then(lambda _: self.result())
            self._tracker.notify(self, over)
        return self._future


class Tracker:
    """Keeps a group's calls alive until they are over, even if the caller drops them."""

    def __init__(self) -> None:
        self._running: dict[int, Running] = {}
        self._sweep_at = 0
        self._futures: queue.SimpleQueue[tuple[Running, Future[None]] | None] = queue.SimpleQueue()
        self._notifier: threading.Thread | None = None
        self._lock = threading.Lock()
        self._stopped = False
        self.lost: list[Tensor] = []  # memory that a transfer may use until the group closes

    def add(self, work: Running) -> None:
        self._running[id(work)] = work
        if len(self._running) > self._sweep_at:
            self.sweep()

    def forget(self, work: Running) -> None:
        self._running.pop(id(work), None)

    def running(self) -> list[Running]:
        return list(self._running.values())

    def has_steps(self) -> bool:
        """Returns whether some call has yet to put its results in place."""
        return bool(self._running) and any(work.steps for work in self.running())

    def sweep(self) -> None:
        """Finishes the calls that nobody has waited for, but that are over."""
        if self._running:
            for work in self.running():
                work.advance(0)
            self._sweep_at = 2 * len(self._running) + 8

    def drain(self, seconds: float) -> None:
        """Gives the calls that long to end."""
        deadline = time.monotonic() + seconds
        for work in self.running():
            while time.monotonic() < deadline and not work.advance(_abi.SLICE):
                pass

    def notify(self, work: Running, over: Future[None]) -> None:
        """Completes the future when the call is over."""
        # A callback that waits for a call of its own, as PowerSGD's do, runs on the
        # notifier, and so cannot leave that to the notifier.
        if self._stopped or threading.current_thread() is self._notifier or work.advance(0):
            _complete(work, over)
        elif not work.in_order:
            threading.Thread(target=_complete, args=(work, over), daemon=True).start()
        else:
            self._futures.put((work, over))
            with self._lock:
                if self._notifier is None:
                    self._notifier = threading.Thread(target=self._serve, name="weft", daemon=True)
                    self._notifier.start()

    def _serve(self) -> None:
        while item := self._futures.get():
            _complete(*item)
            del item  # or its tensors would live until the next call

    def stop(self) -> None:
        """Ends the notifier. The communicator must be closed, so that every call ends."""
        self._stopped = True
        self._futures.put(None)
        if self._notifier is not None and self._notifier is not threading.current_thread():
            self._notifier.join()
        self.lost.clear()
        self.sweep()


def _complete(work: Running, over: Future[None]) -> None:
    while not work.advance(_abi.SLICE):
        pass
    over.set_result(None)
