"""PyTorch's dtypes and reductions, in weft's terms."""

from typing import Any

import torch
from torch.distributed import ReduceOp

from . import _abi

NATIVE = {
    torch.int8: _abi.INT8,
    torch.uint8: _abi.UINT8,
    torch.int16: _abi.INT16,
    torch.uint16: _abi.UINT16,
    torch.int32: _abi.INT32,
    torch.uint32: _abi.UINT32,
    torch.int64: _abi.INT64,
    torch.uint64: _abi.UINT64,
    torch.float16: _abi.FLOAT16,
    torch.bfloat16: _abi.BFLOAT16,
    torch.float32: _abi.FLOAT32,
    torch.float64: _abi.FLOAT64,
    torch.float8_e4m3fn: _abi.FLOAT8_E4M3,
    torch.float8_e5m2: _abi.FLOAT8_E5M2,
    torch.complex64: _abi.COMPLEX64,
    torch.complex128: _abi.COMPLEX128,
    torch.bool: _abi.BOOL,
}

OPS = {
    ReduceOp.SUM: _abi.SUM,
    ReduceOp.PRODUCT: _abi.PROD,
    ReduceOp.MIN: _abi.MIN,
    ReduceOp.MAX: _abi.MAX,
    ReduceOp.AVG: _abi.AVG,
    ReduceOp.BAND: _abi.AND,
    ReduceOp.BOR: _abi.OR,
    ReduceOp.BXOR: _abi.XOR,
}

# A ReduceOp's hash is its kind's number, and is much quicker to get than its kind.
OPS_BY_HASH = {hash(ReduceOp(kind)): op for kind, op in OPS.items()}


def kind_of(op: ReduceOp) -> ReduceOp.RedOpType:
    kind: ReduceOp.RedOpType = op.op  # type: ignore[attr-defined]
    return kind


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the count and the weft_type that a tensor travels as."""
    dtype = tensor.dtype
    if dtype in NATIVE:
        return tensor.numel(), NATIVE[dtype]
    if dtype.is_complex:
        return 2 * tensor.numel(), NATIVE[dtype.to_real()]
    return tensor.nbytes, _abi.UINT8


def reduction(kind: ReduceOp.RedOpType, dtype: torch.dtype) -> int:
    """Returns the weft_op for a reduction. The library refuses one that its own types lack."""
    op = _abi.SUM if kind == ReduceOp.PREMUL_SUM else OPS.get(kind)
    if op is not None and (dtype in NATIVE or (dtype.is_complex and op in (_abi.SUM, _abi.AVG))):
        return op
    raise ValueError(f"weft: {kind.name} is not defined for {dtype}; convert the tensor first")


def premultiplied(tensor: torch.Tensor, op: ReduceOp) -> torch.Tensor:
    """Returns a copy of the tensor, times a PREMUL_SUM's factor."""
    if not tensor.is_floating_point():
        raise ValueError(f"weft: PREMUL_SUM needs a floating-point tensor, not {tensor.dtype}")
    state: Any = op.__getstate__()
    return tensor.detach().clone().mul_(state[1])
