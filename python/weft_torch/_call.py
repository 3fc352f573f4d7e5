"""Builds one PyTorch call out of the library's, on contiguous host memory."""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from . import _abi
from ._comm import Comm
from ._types import extent, kind_of, premultiplied
from ._work import Running

_PLAIN = (Tensor, torch.nn.Parameter)
_Self = TypeVar("_Self")


def is_direct(tensor: Tensor) -> bool:
    """Returns whether the library can use the tensor's own memory."""
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Returns whether the stretches of memory that two tensors span meet."""
    if a.device != b.device or not all(_has_memory(t) for t in (a, b)):
        return False
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.numel() > 0


def _end(tensor: Tensor) -> int:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _copy_back(tensor: Tensor, host: Tensor) -> None:
    host = host.view(tensor.shape)
    if not tensor.is_cuda:
        tensor.data.copy_(host)
        return
    # A stream of its own does not first wait for the kernels queued in the meantime.
    stream = torch.cuda.Stream(tensor.device)
    with torch.cuda.stream(stream):
        tensor.data.copy_(host)
    stream.synchronize()  # a strided copy ends with a kernel, and every stream must see it


class Call:
    """A context manager. Inside it, stage tensors and issue transfers; then return work."""

    def __init__(
        self, comm: Comm, outputs: list[Tensor], wait: bool, in_order: bool = True
    ) -> None:
        self.lib, self.rank, self.size = comm.lib, comm.rank, comm.size
        self._comm, self._tracker = comm, comm.tracker
        self._wait = wait
        self.work = Running(self._tracker, outputs, in_order)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if kind is not None:
            self.work.steps.clear()
            if not issubclass(kind, Exception):
                # An interrupt may have come between a transfer's start and its record.
                self._tracker.lost.extend(self.work.memory)
        self._tracker.add(self.work)
        if kind is None and self._wait:
            self.work.wait()
            self._tracker.sweep()

    def issue(self, function: Callable[..., int], *arguments: object) -> None:
        if self._wait and self._comm.may_block:
            self._comm.block(function, *arguments)
        else:
            result = function(self._comm.handle, *arguments, _abi.START)
            if result < 0:
                raise _abi.last_error(result)
            self.work.requests.append(result)

    def then(self, step: Callable[[], object]) -> None:
        """Adds a step for when all the transfers have succeeded."""
        self.work.steps.append(step)

    def scratch(self, like: Tensor, *shape: int) -> Tensor:
        if like.layout is not torch.strided:
            raise ValueError(f"weft: only all_reduce takes a {like.layout} tensor; use to_dense()")
        if like.is_cuda:
            # Kernels that are already queued may still use the tensor.
            torch.cuda.current_stream(like.device).synchronize()
        host = torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        self.work.memory.append(host)
        return host

    def read(self, tensor: Tensor) -> Tensor:
        """Returns memory that holds the tensor's values."""
        return self._hold(tensor) if is_direct(tensor) else self.copy(tensor)

    def copy(self, tensor: Tensor) -> Tensor:
        self._follow(tensor, direct=False)
        return self.scratch(tensor, *tensor.shape).copy_(tensor.detach())

    def contribution(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        """Returns what this rank gives to a reduction."""
        if kind_of(op) != ReduceOp.PREMUL_SUM:
            return tensor
        self._follow(tensor, direct=False)
        return premultiplied(tensor, op)

    def write(self, tensor: Tensor, keep: bool = False) -> Tensor:
        """Returns memory whose values end up in the tensor. With keep, it starts with them."""
        if is_direct(tensor):
            return self._hold(tensor)
        host = self.read(tensor) if keep else self.scratch(tensor, *tensor.shape)
        self.deliver(tensor, host)
        return host

    def deliver(self, tensor: Tensor, host: Tensor) -> None:
        self._follow(tensor, direct=True)  # two copies back could otherwise swap places
        self.then(lambda: _copy_back(tensor, host))

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns memory that holds equal tensors, one after another."""
        host = self.scratch(tensors[0], len(tensors), tensors[0].numel())
        for row, tensor in zip(host, tensors, strict=True):
            self._follow(tensor, direct=False)
            row.view(tensor.shape).copy_(tensor.detach())
        return host

    def write_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns memory whose rows end up in equal tensors."""
        host = self.scratch(tensors[0], len(tensors), tensors[0].numel())
        for row, tensor in zip(host, tensors, strict=True):
            self.deliver(tensor, row)
        return host

    def _follow(self, tensor: Tensor, direct: bool) -> None:
        """Waits for earlier collectives that write to the tensor.

        The library keeps its calls in order, but not the copies made before and after them.
        """
        for work in self._tracker.running():
            copied = bool(work.steps) or not direct
            if copied and work.in_order and any(_overlap(tensor, t) for t in work.outputs):
                work.wait()

    def _hold(self, tensor: Tensor) -> Tensor:
        self._follow(tensor, direct=True)
        # An alias keeps the memory alive even if the caller rebinds tensor.data.
        alias = tensor.detach()
        self.work.memory.append(alias)
        return alias


def blocks(tensors: Sequence[Tensor]) -> object:
    """Returns the array of weft_block for staged tensors."""
    return (_abi.Block * len(tensors))(*(_abi.Block(t.data_ptr(), extent(t)[0]) for t in tensors))
