// PyTorch's dtypes, reductions and tensors, in weft's terms.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "library.hpp"

namespace weft_torch {

using at::Tensor;
using c10d::ReduceOp;
using Tensors = std::vector<Tensor>;

// A dtype that weft lacks travels as bytes, under its own number so that ranks compare it.
inline weft_type type_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kChar: return WEFT_INT8;
    case at::kByte: return WEFT_UINT8;
    case at::kShort: return WEFT_INT16;
    case at::kUInt16: return WEFT_UINT16;
    case at::kInt: return WEFT_INT32;
    case at::kUInt32: return WEFT_UINT32;
    case at::kLong: return WEFT_INT64;
    case at::kUInt64: return WEFT_UINT64;
    case at::kHalf: return WEFT_FLOAT16;
    case at::kBFloat16: return WEFT_BFLOAT16;
    case at::kFloat: return WEFT_FLOAT32;
    case at::kDouble: return WEFT_FLOAT64;
    case at::kFloat8_e4m3fn: return WEFT_FLOAT8_E4M3;
    case at::kFloat8_e5m2: return WEFT_FLOAT8_E5M2;
    case at::kComplexFloat: return WEFT_COMPLEX64;
    case at::kComplexDouble: return WEFT_COMPLEX128;
    case at::kBool: return WEFT_BOOL;
    default: return weft_type(WEFT_OPAQUE + int(dtype));
  }
}

inline size_t count_of(const Tensor& tensor) {
  return type_of(tensor.scalar_type()) < WEFT_OPAQUE ? tensor.numel() : tensor.nbytes();
}

// Returns the dtype in which the library reduces this one.
inline at::ScalarType reduced_as(at::ScalarType dtype) {
  if (dtype == at::kComplexHalf) return at::kComplexFloat;
  TORCH_CHECK_VALUE(type_of(dtype) < WEFT_OPAQUE, "weft: reductions are not defined for ", dtype,
                    "; convert the tensor first");
  return dtype;
}

inline weft_op op_of(const ReduceOp& op) {
  switch (op.op_) {
    case ReduceOp::SUM:
    case ReduceOp::PREMUL_SUM: return WEFT_SUM;
    case ReduceOp::AVG: return WEFT_AVG;
    case ReduceOp::PRODUCT: return WEFT_PROD;
    case ReduceOp::MIN: return WEFT_MIN;
    case ReduceOp::MAX: return WEFT_MAX;
    case ReduceOp::BAND: return WEFT_AND;
    case ReduceOp::BOR: return WEFT_OR;
    case ReduceOp::BXOR: return WEFT_XOR;
    default: TORCH_CHECK_VALUE(false, "weft: reduction ", int(op.op_), " is unknown");
  }
}

// Multiplies a tensor by a PREMUL_SUM's factor.
inline void premultiply(const Tensor& tensor, const ReduceOp& op) {
  TORCH_CHECK_VALUE(tensor.is_floating_point(), "weft: PREMUL_SUM needs a floating-point tensor, not ",
                    tensor.scalar_type());
  auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(factor, "weft: PREMUL_SUM needs a factor");
  if (factor->tensor_factor.defined()) {
    tensor.mul_(factor->tensor_factor.reshape({}));
  } else {
    tensor.mul_(factor->double_factor);
  }
}

// Returns whether the library can use the tensor's own memory.
inline bool is_direct(const Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// The stretch of memory that a tensor's elements lie in.
struct Span {
  explicit Span(const Tensor& tensor) : begin(static_cast<const char*>(tensor.const_data_ptr())), end(begin) {
    if (tensor.numel() == 0) return;
    int64_t last = 0;
    for (int64_t d = 0; d < tensor.dim(); d++) last += (tensor.size(d) - 1) * tensor.stride(d);
    end += (last + 1) * tensor.element_size();
    const size_t needed = (tensor.storage_offset() + last + 1) * tensor.element_size();
    TORCH_CHECK_VALUE(needed <= tensor.storage().nbytes(), "weft: a tensor needs ", needed, " bytes of its storage, which has ",
                      tensor.storage().nbytes(), "; was that freed with resize_?");
  }

  bool meets(c10::ArrayRef<Span> others) const {
    return std::any_of(others.begin(), others.end(),
                       [&](const Span& s) { return std::max(begin, s.begin) < std::min(end, s.end); });
  }

  const char *begin, *end;
};

using Spans = c10::SmallVector<Span, 2>;

inline void check_like(const char* name, const Tensor& tensor, const Tensor& model, int64_t count = -1) {
  TORCH_CHECK_VALUE(tensor.scalar_type() == model.scalar_type(), "weft: ", name, " is ", tensor.scalar_type(),
                    ", but must be ", model.scalar_type());
  TORCH_CHECK_VALUE(count < 0 || tensor.numel() == count, "weft: ", name, " has ", tensor.numel(),
                    " elements, but needs ", count);
}

}  // namespace weft_torch
