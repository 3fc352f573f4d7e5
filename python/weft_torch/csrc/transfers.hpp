// Each transfer on single tensors, with the checks that keep it inside their memory.
#pragma once

#include "call.hpp"

namespace weft_torch {

// The tensors given to these methods may have any strides, and may overlap.
class Transfers : public Call {
 public:
  Transfers(const std::shared_ptr<Comm>& comm, const Form& form, at::TensorList inputs, at::TensorList outputs)
      : Call(comm, form, inputs, outputs), rank_(comm->rank), size_(comm->size) {}

  void broadcast(const Tensor& tensor, int root) {
    Tensor buffer = rank_ == root ? read(tensor) : write(tensor);
    add(WEFT_BROADCAST, buffer, buffer.data_ptr(), nullptr).root = root;
  }

  void all_reduce(const Tensor& tensor, const ReduceOp& op) { reduce(WEFT_ALL_REDUCE, unexpanded(tensor), op, true); }

  void reduce(const Tensor& tensor, const ReduceOp& op, int root) {
    reduce(WEFT_REDUCE, tensor, op, rank_ == root).root = root;
  }

  void reduce_scatter(const Tensor& output, const Tensor& input, const ReduceOp& op) {
    check_like("the input", input, output, output.numel() * size_);
    Tensor dst = write(output, false, reduced_as(output.scalar_type()));
    Tensor src = contribute(input, op, offset(dst, -rank_, dst));
    add(WEFT_REDUCE_SCATTER, dst, dst.data_ptr(), src.data_ptr()).op = op_of(op);
  }

  void reduce_scatter(const Tensor& output, at::TensorList inputs, const ReduceOp& op) {
    check_list("the input list", inputs, output);
    check_like("the output", output, output, inputs[rank_].numel());
    if (are_even(inputs)) return reduce_scatter(output, read_all(inputs), op);
    Tensor dst = write(output, false, reduced_as(output.scalar_type()));
    Tensors src;
    for (const auto& input : inputs) src.push_back(contribute(input, op));
    add(WEFT_REDUCE_SCATTER_V, dst, dst.data_ptr(), blocks(src)).op = op_of(op);
  }

  void all_gather(const Tensor& output, const Tensor& input) {
    check_like("the output", output, input, input.numel() * size_);
    Tensor dst = write(output), src = read(input, offset(dst, rank_, input));
    add(WEFT_ALL_GATHER, src, dst.data_ptr(), src.data_ptr());
  }

  void all_gather(at::TensorList outputs, const Tensor& input) {
    check_list("the output list", outputs, input);
    check_like("the input", input, input, outputs[rank_].numel());
    if (are_even(outputs)) return all_gather(write_all(outputs), input);
    Tensors dst = write_each(outputs);
    Tensor src = read(input, dst[rank_].data_ptr());
    add(WEFT_ALL_GATHER_V, src, blocks(dst), src.data_ptr());
  }

  // Only the root has an output.
  void gather(const Tensor& output, const Tensor& input, int root) {
    if (rank_ == root) check_like("the output", output, input, input.numel() * size_);
    void* dst = rank_ == root ? write(output).data_ptr() : nullptr;
    Tensor src = read(input);
    add(WEFT_GATHER, src, dst, src.data_ptr()).root = root;
  }

  void gather(at::TensorList outputs, const Tensor& input, int root) {
    if (rank_ == root) check_list("the output list", outputs, input, input.numel());
    gather(rank_ == root ? write_all(outputs) : Tensor(), input, root);
  }

  void scatter(const Tensor& output, at::TensorList inputs, int root) {
    if (rank_ == root) check_list("the input list", inputs, output, output.numel());
    Tensor dst = write(output);
    add(WEFT_SCATTER, dst, dst.data_ptr(), rank_ == root ? read_all(inputs).data_ptr() : nullptr).root = root;
  }

  void all_to_all(at::TensorList outputs, at::TensorList inputs) {
    TORCH_CHECK_VALUE(!outputs.empty(), "weft: the output list is empty");
    check_list("the output list", outputs, outputs[0]);
    check_list("the input list", inputs, outputs[0]);
    Tensors dst = write_each(outputs), src;
    for (const auto& input : inputs) src.push_back(read(input));
    add(WEFT_ALL_TO_ALL_V, dst[0], blocks(dst), blocks(src)).count = 0;
  }

  void all_to_all(const Tensor& output, const Tensor& input, at::IntArrayRef output_rows, at::IntArrayRef input_rows) {
    check_like("the input", input, output);
    Tensor dst = write(output), src = read(input);
    add(WEFT_ALL_TO_ALL_V, dst, blocks(split("output", dst, output_rows)), blocks(split("input", src, input_rows))).count = 0;
  }

  void send(const Tensor& tensor, int peer, int tag) {
    Tensor src = read(tensor);
    address(add(WEFT_SEND_TAGGED, src, nullptr, src.data_ptr()), peer, tag);
  }

  void recv(const Tensor& tensor, int peer, int tag) {
    Tensor dst = write(tensor);
    address(add(WEFT_RECV_TAGGED, dst, dst.data_ptr(), nullptr), peer, tag);
  }

 private:
  weft_call& reduce(weft_kind kind, const Tensor& tensor, const ReduceOp& op, bool gets_result) {
    bool in_place = gets_result && op.op_ != ReduceOp::PREMUL_SUM;
    Tensor dst = gets_result ? write(tensor, in_place, reduced_as(tensor.scalar_type())) : Tensor();
    Tensor src = in_place ? dst : contribute(tensor, op);
    weft_call& call = add(kind, src, gets_result ? dst.data_ptr() : nullptr, src.data_ptr());
    call.op = op_of(op);
    return call;
  }

  // Returns a view without the repeats that expand() makes, which cannot be written to. An empty
  // call for each such dimension, which runs first, makes sure that all ranks leave out the same ones.
  Tensor unexpanded(Tensor tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_contiguous()) return tensor;
    for (int64_t d = 0; d < tensor.dim(); d++) {
      if (tensor.stride(d) != 0 || tensor.size(d) < 2) continue;
      tensor = tensor.slice(d, 0, 1);
      add(WEFT_ALL_GATHER).type = weft_type(WEFT_OPAQUE + kExpanded + d);
    }
    return tensor;
  }

  static void address(weft_call& call, int peer, int tag) {
    TORCH_CHECK_VALUE(tag >= 0, "weft: the tag is ", tag, ", but must not be negative");
    call.root = peer;
    call.tag = tag;
  }

  // Returns the address that lies so many blocks after a tensor's.
  static const void* offset(const Tensor& tensor, int64_t blocks, const Tensor& block) {
    return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(tensor.data_ptr()) + blocks * block.nbytes());
  }

  static bool are_even(at::TensorList tensors) {
    return std::all_of(tensors.begin(), tensors.end(), [&](const Tensor& t) { return t.numel() == tensors[0].numel(); });
  }

  Tensors write_each(at::TensorList tensors) {
    Tensors staged;
    for (const auto& tensor : tensors) staged.push_back(write(tensor));
    return staged;
  }

  void check_list(const char* name, at::TensorList tensors, const Tensor& model, int64_t count = -1) const {
    TORCH_CHECK_VALUE(tensors.size() == size_t(size_), "weft: ", name, " has ", tensors.size(), " tensors for ", size_, " ranks");
    auto member = std::string("a tensor of ") + name;
    for (const auto& tensor : tensors) check_like(member.c_str(), tensor, model, count);
  }

  Tensors split(const char* name, const Tensor& tensor, at::IntArrayRef given) const {
    TORCH_CHECK_VALUE(tensor.dim() > 0, "weft: the ", name, " has no rows to split");
    auto rows = given.empty() ? std::vector<int64_t>(size_, tensor.size(0) / size_) : given.vec();
    TORCH_CHECK_VALUE(rows.size() == size_t(size_) && c10::sum_integers(rows) == tensor.size(0) &&
                          *std::min_element(rows.begin(), rows.end()) >= 0,
                      "weft: the ", name, "'s ", tensor.size(0), " rows do not split into ", at::IntArrayRef(rows), " for ",
                      size_, " ranks");
    return tensor.split_with_sizes(rows);
  }

  const int rank_, size_;
};

}  // namespace weft_torch
