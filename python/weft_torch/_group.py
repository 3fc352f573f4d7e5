"""The process group: PyTorch's methods, mapped onto transfers."""

# PyTorch's stubs overload these methods, and name their arguments differently in each release.
# mypy: disable-error-code="override, assignment"

import contextlib
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp, Work

from ._call import is_direct
from ._comm import Comm
from ._errors import WeftError
from ._join import join
from ._transfers import Transfers
from ._types import NATIVE, OPS_BY_HASH, kind_of
from ._work import Batch, Finished

# Seconds that destroy_process_group gives the calls that nobody waited for.
_GRACE = 5.0

_SUM = ReduceOp(ReduceOp.SUM)
_FINISHED = Finished()


def _only(tensors: Any) -> Any:
    """PyTorch wraps each argument in a list, with an entry for each local device."""
    if type(tensors) is not list and isinstance(tensors, Tensor):  # isinstance is slow to fail
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"weft: a call takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def _op(opts: Any) -> ReduceOp:
    """The options may be absent, or just the reduction."""
    op = getattr(opts, "reduceOp", _SUM if opts is None else opts)
    return op if isinstance(op, ReduceOp) else ReduceOp(op)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


class WeftGroup(dist.ProcessGroup):
    """One weft communicator. Each group joins by itself, through its own store."""

    # PyTorch asks these of a group's back end, which here is the group itself.
    supports_splitting = False
    supports_coalescing = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._store = store
        self._batch: list[Work] | None = None
        self._pairing = threading.Lock()  # keeps a tag next to its message
        self._comm = Comm(join(store, rank, size, timeout), rank, size)

    def shutdown(self) -> None:
        try:
            self._comm.close(grace=_GRACE)
        except WeftError:
            # The exception cuts PyTorch's own work short, and a new group needs that done.
            with contextlib.suppress(ValueError):  # if PyTorch does not know this group
                dist.destroy_process_group(self)
            raise

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")
        with contextlib.suppress(WeftError):
            self._comm.close()

    def getBackendName(self) -> str:
        return "weft"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        """Calls are issued one by one, and waited for together."""
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or [], None
        return Batch(batch)

    def _call(self, outputs: list[Tensor], opts: Any, in_order: bool = True) -> Transfers:
        call = Transfers(self._comm, outputs, not getattr(opts, "asyncOp", True), in_order)
        if self._batch is not None:
            self._batch.append(call.work)
        return call

    def barrier(self, opts: Any = None) -> Work:
        with self._call([], opts) as call:
            call.barrier()
        return call.work

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        with self._call([tensor], opts) as call:
            call.broadcast(tensor, _root(opts))
        return call.work

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        comm = self._comm
        if not getattr(opts, "asyncOp", True) and comm.may_block and is_direct(tensor):
            # The common case, without the bookkeeping that would double a short call's time.
            elem, op = NATIVE.get(tensor.dtype), OPS_BY_HASH.get(hash(opts.reduceOp))
            if elem is not None and op is not None and not comm.tracker.has_steps():
                data = tensor.data_ptr()
                comm.block(comm.lib.weft_all_reduce, data, data, tensor.numel(), elem, op)
                comm.tracker.sweep()
                return _FINISHED
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, _op(opts))
        return self.allreduce_coalesced([tensor], opts)

    def _allreduce_sparse(self, tensor: Tensor, op: ReduceOp) -> Work:
        """Sums the entries that any rank has. It blocks, since those must be known first."""
        if kind_of(op) != ReduceOp.SUM:
            raise ValueError(f"weft: sparse tensors can only be summed, not {kind_of(op).name}")
        mine = tensor.detach().coalesce()
        indices, values = mine.indices().t(), mine.values()
        counts = torch.empty(self.size(), dtype=torch.int64, device="cpu")
        with Transfers(self._comm, [], wait=True) as call:
            call.all_gather(counts, counts.new_tensor([len(values)]))
        rows = counts.tolist()
        all_indices = indices.new_empty(sum(rows), indices.shape[1])
        with Transfers(self._comm, [], wait=True) as call:
            call.all_gather_list(all_indices.split(rows), indices)
        # The library adds, since PyTorch would in this thread's floating-point mode.
        union, places = all_indices.unique(dim=0, return_inverse=True)
        sums = values.new_zeros(len(union), *values.shape[1:])
        sums[places.split(rows)[self.rank()]] = values
        with Transfers(self._comm, [tensor], wait=True) as call:
            call.all_reduce(sums, op)
        total = torch.sparse_coo_tensor(union.t(), sums, tensor.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return call.work

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        with self._call(tensors, opts) as call:
            for tensor in tensors:
                call.all_reduce(tensor, _op(opts))
        return call.work

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        reduction = _op(op if isinstance(opts, int) else opts)
        with self._call([tensor], opts) as call:
            call.reduce(tensor if root == call.rank else None, tensor, reduction, root)
        return call.work

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        outputs = outputs if isinstance(tensors, Tensor) else _only(outputs)
        with self._call(outputs, opts) as call:
            call.all_gather_list(outputs, _only(tensors))
        return call.work

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        with self._call([t for row in outputs for t in row], opts) as call:
            for tensor, *column in zip(tensors, *outputs, strict=True):
                call.all_gather_list(column, tensor)
        return call.work

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        with self._call(outputs, opts) as call:
            for output, tensor in zip(outputs, tensors, strict=True):
                call.all_gather(output, tensor)
        return call.work

    def reduce_scatter(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        tensors = tensors if isinstance(outputs, Tensor) else _only(tensors)
        with self._call([_only(outputs)], opts) as call:
            call.reduce_scatter_list(_only(outputs), tensors, _op(opts))
        return call.work

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        with self._call(outputs, opts) as call:
            for output, tensor in zip(outputs, tensors, strict=True):
                call.reduce_scatter(output, tensor, _op(opts))
        return call.work

    def gather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        if outputs and not isinstance(tensors, Tensor):
            outputs = _only(outputs)
        with self._call(outputs, opts) as call:
            call.gather(outputs, _only(tensors), _root(opts))
        return call.work

    def scatter(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        if tensors and not isinstance(outputs, Tensor):
            tensors = _only(tensors)
        with self._call([_only(outputs)], opts) as call:
            call.scatter(_only(outputs), tensors, _root(opts))
        return call.work

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        with self._call(outputs, opts) as call:
            call.all_to_all(outputs, tensors)
        return call.work

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        rows: list[int],
        opts: Any = None,
    ) -> Work:
        with self._call([output], opts) as call:
            call.all_to_all_split(output, tensor, output_rows, rows)
        return call.work

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        with self._pairing, self._call(tensors, None, in_order=False) as call:
            call.send(_only(tensors), dstRank, tag)
        return call.work

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        with self._pairing, self._call(tensors, None, in_order=False) as call:
            call.recv(_only(tensors), srcRank, tag)
        return call.work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise NotImplementedError("weft: cannot receive from any source; pass src")

    # The names that PyTorch used before 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
