// The sum of sparse tensors.
#pragma once

#include <c10/util/ScopeExit.h>

#include "transfers.hpp"

namespace weft_torch {

// Each row has a rank's number of sparse dimensions, and then its sizes. Another shape's indices
// could lie outside this rank's tensor.
inline void check_shapes(Comm& comm, const Tensor& shapes) {
  auto describe = [&](int rank) {
    at::IntArrayRef shape(shapes[rank].const_data_ptr<int64_t>(), shapes.size(1));
    return c10::str("rank ", rank, " has a tensor of ", shape.slice(1), " with sparse_dim ", shape[0]);
  };
  for (int rank = 1; rank < comm.size; rank++) {
    if (shapes[rank].equal(shapes[0])) continue;
    auto text = c10::str("weft: mismatched calls: ", describe(0), ", but ", describe(rank));
    comm.raise(std::make_exception_ptr(Error(WEFT_ERR_MISMATCH, text)));
  }
}

// Returns the distinct rows, and each row's place among them.
inline std::pair<Tensor, Tensor> distinct(const Tensor& rows) {
  if (rows.size(1) == 0) return {rows.slice(0, 0, 1), rows.new_zeros({rows.size(0)})};  // unique_dim refuses these
  auto [entries, places, unused] = at::unique_dim(rows, 0, true, true);
  return {entries, places};
}

// Sums the entries that any rank has. It blocks, since those must be known first.
inline WorkPtr all_reduce_sparse(const std::shared_ptr<Comm>& comm, const Tensor& tensor, const ReduceOp& op, double timeout) {
  TORCH_CHECK_VALUE(op.op_ == ReduceOp::SUM, "weft: sparse tensors can only be summed");
  at::NoGradGuard no_grad;
  const auto type = c10d::OpType::_ALLREDUCE_SPARSE;
  auto blocking = [&](auto stage) {
    Transfers call(comm, {nullptr, type, timeout, false}, {}, {});
    stage(call);
    call.run();
  };
  ProfilerEvent event("weft:sparse_all_reduce", tensor);
  auto end_event = c10::make_scope_exit([&] { event.end(); });

  Tensor mine = tensor.cpu().coalesce();
  Tensor indices = mine._indices().t(), values = mine._values();
  std::vector<int64_t> header = {values.size(0), mine.sparse_dim()};
  header.insert(header.end(), mine.sizes().begin(), mine.sizes().end());
  Tensor headers = at::empty({comm->size, std::ssize(header)}, at::kLong);
  blocking([&](Transfers& call) { call.all_gather(headers, at::tensor(header)); });
  check_shapes(*comm, headers.slice(1, 1));
  Tensor counts = headers.select(1, 0).contiguous();
  at::IntArrayRef rows(counts.const_data_ptr<int64_t>(), comm->size);
  Tensor all_indices = indices.new_empty({c10::sum_integers(rows), indices.size(1)});
  blocking([&](Transfers& call) { call.all_gather(all_indices.split_with_sizes(rows), indices); });

  // The library adds, since PyTorch would in this thread's floating-point mode.
  auto [entries, places] = distinct(all_indices);
  auto shape = values.sizes().vec();
  shape[0] = entries.size(0);
  Tensor sums = values.new_zeros(shape).index_copy_(0, places.split_with_sizes(rows)[comm->rank], values);
  blocking([&](Transfers& call) { call.all_reduce(sums, op); });
  tensor.copy_(at::sparse_coo_tensor(entries.t().contiguous(), sums, tensor.sizes(), mine.options())._coalesced_(true));
  return c10::make_intrusive<FinishedWork>(comm->rank, type, tensor);
}

}  // namespace weft_torch
