"""Each transfer on single tensors, with the checks that keep it inside their memory."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from . import _abi
from ._call import Call, blocks
from ._errors import MismatchError
from ._types import extent, kind_of, reduction


def check_like(name: str, tensor: Tensor, model: Tensor, count: int | None = None) -> None:
    if tensor.dtype != model.dtype:
        raise ValueError(f"weft: {name} is {tensor.dtype}, but must be {model.dtype}")
    if count is not None and tensor.numel() != count:
        raise ValueError(f"weft: {name} has {tensor.numel()} elements, but needs {count}")


class Transfers(Call):
    """The tensors given to these methods may have any strides and be on any device."""

    def check_list(
        self, name: str, tensors: Sequence[Tensor], model: Tensor, count: int | None = None
    ) -> None:
        if len(tensors) != self.size:
            raise ValueError(f"weft: {name} has {len(tensors)} tensors for {self.size} ranks")
        for i, tensor in enumerate(tensors):
            check_like(f"tensor {i} of {name}", tensor, model, count)

    def barrier(self) -> None:
        self.issue(self.lib.weft_barrier)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        host = self.read(tensor) if self.rank == root else self.write(tensor)
        self.issue(self.lib.weft_broadcast, host.data_ptr(), *extent(host), root)

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> None:
        code, source = reduction(kind_of(op), tensor.dtype), self.contribution(tensor, op)
        dst = self.write(tensor, keep=source is tensor)
        src = dst if source is tensor else self.read(source)
        self.issue(self.lib.weft_all_reduce, dst.data_ptr(), src.data_ptr(), *extent(dst), code)

    def reduce(self, output: Tensor | None, tensor: Tensor, op: ReduceOp, root: int) -> None:
        """Only the root has an output."""
        code = reduction(kind_of(op), tensor.dtype)
        src = self.read(self.contribution(tensor, op))
        dst = None if output is None else self.write(output).data_ptr()
        self.issue(self.lib.weft_reduce, dst, src.data_ptr(), *extent(src), code, root)

    def reduce_scatter(self, output: Tensor, tensor: Tensor, op: ReduceOp) -> None:
        check_like("the input", tensor, output, output.numel() * self.size)
        code = reduction(kind_of(op), tensor.dtype)
        dst, src = self.write(output), self.read(self.contribution(tensor, op))
        self.issue(self.lib.weft_reduce_scatter, dst.data_ptr(), src.data_ptr(), *extent(dst), code)

    def all_gather(self, output: Tensor, tensor: Tensor) -> None:
        check_like("the output", output, tensor, tensor.numel() * self.size)
        dst, src = self.write(output), self.read(tensor)
        self.issue(self.lib.weft_all_gather, dst.data_ptr(), src.data_ptr(), *extent(src))

    def all_gather_list(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        self.check_list("the output list", outputs, tensor)
        check_like("the input", tensor, tensor, outputs[self.rank].numel())
        if all(output.numel() == tensor.numel() for output in outputs):
            self.all_gather(self.write_all(outputs), tensor)
        else:
            dst, src = [self.write(t) for t in outputs], self.copy(tensor)
            self.issue(self.lib.weft_all_gather_v, blocks(dst), src.data_ptr(), *extent(src))

    def reduce_scatter_list(self, output: Tensor, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        self.check_list("the input list", tensors, output)
        check_like("the output", output, output, tensors[self.rank].numel())
        if all(tensor.numel() == output.numel() for tensor in tensors):
            self.reduce_scatter(output, self.read_all(tensors), op)
            return
        code = reduction(kind_of(op), output.dtype)
        dst, src = self.write(output), [self.read(self.contribution(t, op)) for t in tensors]
        self.issue(self.lib.weft_reduce_scatter_v, dst.data_ptr(), blocks(src), *extent(dst), code)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        dst, src = None, self.read(tensor)
        if self.rank == root:
            self.check_list("the output list", outputs, tensor, tensor.numel())
            dst = self.write_all(outputs).data_ptr()
        self.issue(self.lib.weft_gather, dst, src.data_ptr(), *extent(src), root)

    def scatter(self, output: Tensor, tensors: Sequence[Tensor], root: int) -> None:
        dst, src = self.write(output), None
        if self.rank == root:
            self.check_list("the input list", tensors, output, output.numel())
            src = self.read_all(tensors).data_ptr()
        self.issue(self.lib.weft_scatter, dst.data_ptr(), src, *extent(dst), root)

    def all_to_all(self, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        if not outputs:
            raise ValueError("weft: the output list is empty")
        self.check_list("the output list", outputs, outputs[0])
        self.check_list("the input list", tensors, outputs[0])
        dst, src = [self.write(t) for t in outputs], [self.read(t) for t in tensors]
        self.issue(self.lib.weft_all_to_all_v, blocks(dst), blocks(src), extent(dst[0])[1])

    def all_to_all_split(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], rows: list[int]
    ) -> None:
        dst, src = self.write(output), self.read(tensor)
        if dst.data_ptr() == src.data_ptr():
            src = self.copy(src)
        self.all_to_all(self._split("output", dst, output_rows), self._split("input", src, rows))

    def _split(self, name: str, tensor: Tensor, rows: list[int]) -> list[Tensor]:
        have = len(tensor)
        rows = rows or [have // self.size] * self.size
        if len(rows) != self.size or sum(rows) != have or min(rows) < 0:
            raise ValueError(
                f"weft: the {name}'s {have} rows do not split into {rows} for {self.size} ranks"
            )
        return [tensor[end - n : end] for n, end in zip(rows, accumulate(rows), strict=True)]

    def send(self, tensor: Tensor, peer: int, tag: int) -> None:
        src = self.read(tensor)
        if tag:
            self._tag(self.lib.weft_send, peer, tag)
        self.issue(self.lib.weft_send, src.data_ptr(), *extent(src), peer)

    def recv(self, tensor: Tensor, peer: int, tag: int) -> None:
        def check() -> None:
            if int(sent) != tag:
                raise MismatchError(
                    f"weft: rank {self.rank} expected tag {tag} from rank {peer}, which sent "
                    f"tag {int(sent)}; receive messages in the order that they are sent"
                )

        dst = self.write(tensor)
        if tag:
            sent = self._tag(self.lib.weft_recv, peer, tag)
            self.then(check)
        self.issue(self.lib.weft_recv, dst.data_ptr(), *extent(dst), peer)

    def _tag(self, function: Callable[..., int], peer: int, tag: int) -> Tensor:
        """Messages match in order, so a tag travels ahead of its message to be checked."""
        header = self.read(torch.tensor(tag, dtype=torch.int64, device="cpu"))
        # In a shape that a message without a tag is unlikely to have.
        self.issue(function, header.data_ptr(), 4, _abi.UINT16, peer)
        return header
