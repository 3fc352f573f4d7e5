// Builds one PyTorch call out of the library's, on contiguous memory.
#pragma once

#include "work.hpp"

namespace weft_torch {

// Stage the tensors, add the transfers, and then run it.
class Call {
 public:
  static constexpr weft_kind kBatches = WEFT_SEND;  // the lane of several messages at once

  struct Form {
    const char* title;  // for the profiler
    c10d::OpType type;
    double timeout;  // 0 for the communicator's
    bool async;
    weft_kind lane = WEFT_BARRIER;  // or kBatches, or that of a send or a receive,
    int peer = 0;                   // with its peer
  };

  // The call runs where its first input or output is.
  Call(const std::shared_ptr<Comm>& comm, const Form& form, at::TensorList inputs, at::TensorList outputs)
      : comm_(comm), form_(form), outputs_(outputs), event_(form.title, inputs) {
    comm->check_open();
    if (!inputs.empty() || !outputs.empty()) device_ = (inputs.empty() ? outputs : inputs)[0].device();
    TORCH_CHECK_VALUE(device_.is_cpu() || device_.is_cuda(), "weft: tensors on ", device_, " are not supported");
    if (device_.is_cpu()) return;
    // The group's stream takes over from the caller's, for the copies too.
    c10::Stream stream = comm->stream(device_, form.lane, form.peer);
    c10::Event ready(device_.type());
    ready.record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
    ready.block(stream);
    stream_.reset_stream(stream);
  }

  ~Call() { event_.end(); }

  // Returns memory whose values end up in the tensor. With keep, it starts with them.
  Tensor write(const Tensor& tensor, bool keep = false, std::optional<at::ScalarType> dtype = {}) {
    Span span = enter(tensor);
    if (usable(tensor, dtype) && !span.meets(written_) && !span.meets(read_)) {
      written_.push_back(span);
      return hold(tensor, span);
    }
    Tensor staged = keep ? copy(tensor, dtype) : scratch(tensor.sizes(), dtype.value_or(tensor.scalar_type()));
    deliver_to(tensor, staged);
    return staged;
  }

  // Returns memory that holds the tensor's values. It overlaps no output, unless it starts at in_place.
  Tensor read(const Tensor& tensor, const void* in_place = nullptr, std::optional<at::ScalarType> dtype = {}) {
    Span span = enter(tensor);
    if (!usable(tensor, dtype) || (span.begin != in_place && span.meets(written_))) return copy(tensor, dtype);
    read_.push_back(span);
    return hold(tensor, span);
  }

  // Returns memory that holds what this rank gives to a reduction.
  Tensor contribute(const Tensor& tensor, const ReduceOp& op, const void* in_place = nullptr) {
    auto dtype = reduced_as(tensor.scalar_type());
    if (op.op_ != ReduceOp::PREMUL_SUM) return read(tensor, in_place, dtype);
    Tensor scaled = copy(tensor, dtype);
    premultiply(scaled, op);
    return scaled;
  }

  // Returns memory that holds equal tensors, one after another.
  Tensor read_all(at::TensorList tensors) {
    Tensor rows = scratch({int64_t(tensors.size()), tensors[0].numel()}, tensors[0].scalar_type());
    for (size_t i = 0; i < tensors.size(); i++) {
      follow(enter(tensors[i]), true);
      rows[i].view(tensors[i].sizes()).copy_(tensors[i]);
    }
    return rows;
  }

  // Returns memory whose rows end up in equal tensors.
  Tensor write_all(at::TensorList tensors) {
    Tensor rows = scratch({int64_t(tensors.size()), tensors[0].numel()}, tensors[0].scalar_type());
    for (size_t i = 0; i < tensors.size(); i++) deliver_to(tensors[i], rows[i]);
    return rows;
  }

  // Returns the list of blocks for staged tensors.
  weft_block* blocks(const Tensors& tensors) {
    auto& list = lists_.emplace_back();
    for (const auto& tensor : tensors) list.push_back({tensor.data_ptr(), count_of(tensor)});
    return list.data();
  }

  // Adds a transfer whose type, and count for each block, are those of a staged tensor.
  weft_call& add(weft_kind kind, const Tensor& block, void* dst, const void* src) {
    weft_call& call = add(kind);
    call.type = type_of(block.scalar_type());
    call.count = count_of(block);
    call.dst = dst;
    call.src = src;
    return call;
  }

  weft_call& add(weft_kind kind) {
    calls_.push_back({.kind = kind, .timeout = form_.timeout});
    return calls_.back();
  }

  // Like NCCL's back end, it gives no Work for a blocking call.
  WorkPtr run() {
    if (calls_.empty() || (device_.is_cpu() && !form_.async && comm_->block(calls_))) {
      comm_->sweep();
      if (!deliveries_.empty()) deliver(deliveries_);
      return form_.async ? c10::make_intrusive<FinishedWork>(comm_->rank, form_.type, outputs_) : nullptr;
    }
    auto request = std::make_shared<Request>();
    request->collective = form_.lane == WEFT_BARRIER;
    for (auto& call : calls_) {
      if (call.kind == WEFT_RECV_TAGGED) call.status = &request->receives.emplace_back(Receive{call.count}).status;
    }
    WorkPtr work = device_.is_cpu() ? start(request) : enqueue(request);
    if (form_.async) return work;
    work->wait();
    return nullptr;
  }

 private:
  WorkPtr start(const std::shared_ptr<Request>& request) {
    request->memory.assign(std::move_iterator(memory_.begin()), std::move_iterator(memory_.end()));
    request->written = written_;
    request->written.append(delivered_.begin(), delivered_.end());
    request->delivers = !deliveries_.empty();
    request->deliveries = std::move(deliveries_);
    request->event = std::exchange(event_, {});
    comm_->start(calls_, request);
    return c10::make_intrusive<HostWork>(comm_, form_.type, request, outputs_);
  }

  WorkPtr enqueue(const std::shared_ptr<Request>& request) {
    c10::Stream stream = *stream_.current_stream();
    for (auto& call : calls_) {
      call.memory = WEFT_CUDA_MEMORY;
      call.stream = stream.native_handle();
    }
    request->on_device = true;
    comm_->start(calls_, request);
    deliver(deliveries_);
    stream_.reset();
    return c10::make_intrusive<DeviceWork>(comm_, form_.type, request, outputs_, stream);
  }

  // Checks one of the caller's tensors.
  Span enter(const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "weft: only all_reduce takes a ", tensor.layout(),
                      " tensor; use to_dense()");
    TORCH_CHECK_VALUE(tensor.device() == device_, "weft: one call has tensors on ", device_, " and on ", tensor.device());
    if (device_.is_cuda() && form_.async) {  // or the allocator could give the memory out too soon
      c10::impl::VirtualGuardImpl(device_.type()).recordDataPtrOnStream(tensor.storage().data_ptr(), *stream_.current_stream());
    }
    return Span(tensor);
  }

  static bool usable(const Tensor& tensor, std::optional<at::ScalarType> dtype) {
    return is_direct(tensor) && (!dtype || *dtype == tensor.scalar_type());
  }

  void follow(const Span& span, bool copies) {
    if (device_.is_cpu()) comm_->follow(span, copies);  // a stream keeps its own order
  }

  Tensor hold(const Tensor& tensor, const Span& span) {
    follow(span, false);
    memory_.push_back(tensor.storage());
    return tensor;
  }

  void deliver_to(const Tensor& tensor, const Tensor& staged) {
    Span span = enter(tensor);
    follow(span, true);
    delivered_.push_back(span);
    deliveries_.push_back({tensor.alias(), staged});  // the caller may rebind tensor.data
  }

  Tensor scratch(at::IntArrayRef shape, at::ScalarType dtype) {
    Tensor staged = at::empty(shape, at::TensorOptions(device_).dtype(dtype));
    memory_.push_back(staged.storage());
    return staged;
  }

  Tensor copy(const Tensor& tensor, std::optional<at::ScalarType> dtype) {
    follow(enter(tensor), true);
    return scratch(tensor.sizes(), dtype.value_or(tensor.scalar_type())).copy_(tensor);
  }

  const std::shared_ptr<Comm>& comm_;
  const Form form_;
  const at::TensorList outputs_;
  ProfilerEvent event_;
  at::AutoDispatchBelowADInplaceOrView raw_;
  c10::Device device_ = at::kCPU;
  c10::OptionalStreamGuard stream_;

  c10::SmallVector<weft_call, 1> calls_;
  std::vector<std::vector<weft_block>> lists_;
  c10::SmallVector<c10::Storage, 2> memory_;
  std::vector<Delivery> deliveries_;
  Spans read_, written_, delivered_;  // of the caller's memory; the library uses the first two
};

}  // namespace weft_torch
