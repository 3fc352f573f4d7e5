// The c10d::Backend: PyTorch's methods, mapped onto transfers.
#pragma once

#include <torch/version.h>

#include "join.hpp"
#include "monitor.hpp"
#include "sparse.hpp"

namespace weft_torch {

class Backend : public c10d::Backend {
 public:
  using OpType = c10d::OpType;
  using Lists = std::vector<Tensors>;
  using Milliseconds = std::chrono::milliseconds;

  // Seconds that destroy_process_group gives the calls that nobody waited for.
  static constexpr double kGrace = 5;

  Backend(std::shared_ptr<Comm> comm, Milliseconds timeout) : c10d::Backend(comm->rank, comm->size), comm_(std::move(comm)) {
    Backend::setTimeout(timeout);
  }

  Comm& comm() const { return *comm_; }

  const std::string getBackendName() const override { return "weft"; }
  void setTimeout(Milliseconds timeout) override {
    timeout_ = timeout;
    double seconds = limit();
    if (seconds == 0 && lib.timeout(comm_->handle, &seconds) < 0) return;  // it is closed
    comm_->notifier->timeout = seconds;
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }

  c10::intrusive_ptr<Options> getBackendOptions() override { return c10::make_intrusive<Options>("weft", timeout_); }

  c10d::ErrorType getError() override { return comm_->failure() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS; }

  // Collectives.

  WorkPtr barrier(const c10d::BarrierOptions& opts) override {
    Transfers call(comm_, form("weft:barrier", OpType::BARRIER, opts), {}, {});
    call.add(WEFT_BARRIER);
    return run(call);
  }

  void monitoredBarrier(const c10d::BarrierOptions& opts, bool name_all) override {
    comm_->check_open();
    auto timeout = opts.timeout == c10d::kUnsetTimeout ? timeout_.load() : opts.timeout;
    if (rank_ == 0) return monitor(*comm_, timeout, name_all);
    pass_monitor(*comm_, Seconds(timeout + timeout_.load()).count());  // rank 0 may come later
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    Transfers call(comm_, form("weft:broadcast", OpType::BROADCAST, opts), tensors, tensors);
    call.broadcast(only(tensors), opts.rootRank);
    return run(call);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    if (only(tensors).is_sparse()) return allreduce_sparse(tensors, opts);
    Transfers call(comm_, form("weft:all_reduce", OpType::ALLREDUCE, opts), tensors, tensors);
    call.all_reduce(tensors[0], opts.reduceOp);
    return run(call);
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    collectives_++;
    return all_reduce_sparse(comm_, only(tensors), opts.reduceOp, limit(opts.timeout));
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override {
    Transfers call(comm_, form("weft:all_reduce", OpType::ALLREDUCE_COALESCED, opts), tensors, tensors);
    for (const auto& tensor : tensors) call.all_reduce(tensor, opts.reduceOp);
    return run(call);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    Transfers call(comm_, form("weft:reduce", OpType::REDUCE, opts), tensors, tensors);
    call.reduce(only(tensors), opts.reduceOp, opts.rootRank);
    return run(call);
  }

  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    Transfers call(comm_, form("weft:all_gather", OpType::ALLGATHER, opts), inputs, only(outputs));
    call.all_gather(outputs[0], only(inputs));
    return run(call);
  }

  // outputs has a list for each rank, with a tensor for each input.
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    Tensors all;
    for (const auto& list : outputs) {
      check_pairs(list, inputs);
      all.insert(all.end(), list.begin(), list.end());
    }
    Transfers call(comm_, form("weft:all_gather", OpType::ALLGATHER_COALESCED, opts), inputs, all);
    for (size_t i = 0; i < inputs.size(); i++) {
      Tensors column;
      for (const auto& list : outputs) column.push_back(list[i]);
      call.all_gather(column, inputs[i]);
    }
    return run(call);
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& opts) override {
    Transfers call(comm_, form("weft:all_gather", OpType::_ALLGATHER_BASE, opts), input, output);
    call.all_gather(output, input);
    return run(call);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    check_pairs(outputs, inputs);
    Transfers call(comm_, form("weft:all_gather", OpType::COALESCED, opts), inputs, outputs);
    for (size_t i = 0; i < inputs.size(); i++) call.all_gather(outputs[i], inputs[i]);
    return run(call);
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& opts) override {
    Transfers call(comm_, form("weft:reduce_scatter", OpType::REDUCE_SCATTER, opts), only(inputs), outputs);
    call.reduce_scatter(only(outputs), inputs[0], opts.reduceOp);
    return run(call);
  }

  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& opts) override {
    Transfers call(comm_, form("weft:reduce_scatter", OpType::_REDUCE_SCATTER_BASE, opts), input, output);
    call.reduce_scatter(output, input, opts.reduceOp);
    return run(call);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& opts) override {
    check_pairs(outputs, inputs);
    Transfers call(comm_, form("weft:reduce_scatter", OpType::COALESCED, opts), inputs, outputs);
    for (size_t i = 0; i < inputs.size(); i++) call.reduce_scatter(outputs[i], inputs[i], opts.reduceOp);
    return run(call);
  }

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    Transfers call(comm_, form("weft:gather", OpType::GATHER, opts), inputs, at_root(outputs));
    call.gather(at_root(outputs), only(inputs), opts.rootRank);
    return run(call);
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  WorkPtr gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& opts) override {
    Transfers call(comm_, form("weft:gather", OpType::GATHER, opts), input, output);
    call.gather(output, input, opts.rootRank);
    return run(call);
  }
#endif

  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& opts) override {
    Transfers call(comm_, form("weft:scatter", OpType::SCATTER, opts), at_root(inputs), outputs);
    call.scatter(only(outputs), at_root(inputs), opts.rootRank);
    return run(call);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    Transfers call(comm_, form("weft:all_to_all", OpType::ALLTOALL, opts), inputs, outputs);
    call.all_to_all(outputs, inputs);
    return run(call);
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows, std::vector<int64_t>& input_rows,
                        const c10d::AllToAllOptions& opts) override {
    Transfers call(comm_, form("weft:all_to_all", OpType::ALLTOALL_BASE, opts), input, output);
    call.all_to_all(output, input, output_rows, input_rows);
    return run(call);
  }

  // Messages.

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return post({"weft:send", OpType::SEND, only(tensors), peer, tag});
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    TORCH_CHECK_VALUE(peer >= 0, "weft: there is no rank ", peer);
    return post({"weft:recv", OpType::RECV, only(tensors), peer, tag});
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return transfer(Message{"weft:recvAnySource", OpType::RECVANYSOURCE, only(tensors), WEFT_ANY_RANK, tag});
  }

  // Coalescing. CUDA messages become one batch, since two streams may share a hardware queue, where
  // a receive would hold up the send that its peer needs. Other calls are only waited for together.

  std::atomic<c10::DeviceType> batched_device = at::kCUDA;  // tests without a GPU change it

  bool supportsCoalescing() const override {
    pybind11::gil_scoped_acquire gil;
    auto device = c10::DeviceTypeName(batched_device, true);
    return pybind11::module_::import("weft_torch._coalescing").attr("is_batching")(device).cast<bool>();
  }

  void startCoalescing() override {
    take_block();
    coalescer_ = std::this_thread::get_id();
  }

  WorkPtr endCoalescing() override {
    auto [works, messages] = take_block();
    if (!messages.empty()) works.push_back(transfer(messages));
    if (works.size() == 1) return works[0];
    return c10::make_intrusive<CoalescedWork>(rank_, std::move(works));
  }

  void cancel_coalescing() {
    if (coalescing()) take_block();
  }

  // Other groups.

  c10::intrusive_ptr<Backend> subgroup(const std::vector<int>& ranks, Milliseconds timeout) {
    return derive(timeout, timeout_is_set_ ? kForever : seconds_or(timeout, kForever), [&](weft_comm* made) {
      return lib.subgroup(comm_->handle, ranks.data(), ranks.size(), made, WEFT_START);
    });
  }

  c10::intrusive_ptr<Backend> survivors(const std::vector<int>& exclude) {
    return derive(timeout_, kForever, [&](weft_comm* made) {
      return lib.shrink(comm_->handle, exclude.data(), exclude.size(), made, WEFT_START);
    });
  }

  c10::intrusive_ptr<Backend> grow(int count, Milliseconds patience) {
    return derive(timeout_, Seconds(patience).count(),
                  [&](weft_comm* made) { return lib.grow(comm_->handle, count, made, WEFT_START); });
  }

  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>&, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override {
    if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end()) return nullptr;
    // PyTorch asks once for each kind of device.
    if (auto made = last_split_.lock(); made && made->getGroupUid() == opts->group_name) return made;
    c10::intrusive_ptr<c10d::Backend> made = subgroup(ranks, opts->timeout);
    made->setGroupUid(opts->group_name);
    last_split_ = made;
    return made;
  }

  bool supportsShrinking() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& exclude, int flags,
                                           const c10::intrusive_ptr<Options>& opts) override {
    auto made = survivors({exclude.begin(), exclude.end()});
    if (made->getSize() + exclude.size() != size_t(size_)) {  // PyTorch would number the rest wrongly
      throw Error(WEFT_ERR_FAILED, c10::str("weft: only ", made->getSize(), " of ", size_, " ranks are left, but ", exclude.size(),
                                            " were listed; weft_torch.shrink finds the lost ranks itself"));
    }
    if (opts) made->setTimeout(opts->timeout);
    if (flags) abort();  // SHRINK_ABORT
    return made;
  }

  void abort() override {
    lib.abort(comm_->handle, "its process group was aborted");
    try {
      comm_->close(0);
    } catch (const Error&) {  // the caller has given the group up
    }
    tell_python("stop_recording");
  }

  void shutdown() override {
    try {
      comm_->close(kGrace);
    } catch (...) {
      tell_python("forget");
      throw;
    }
    tell_python("stop_recording");
  }

  // PyTorch names a new group once it has its back ends, which the flight recorder needs.
  void setGroupUid(const std::string& name) override {
    c10d::Backend::setGroupUid(name);
    tell_python("record");
  }

 private:
  struct Message {
    const char* title;
    OpType type;
    Tensor tensor;
    int peer, tag;
  };

  // What a thread has asked for since startCoalescing.
  struct Block {
    std::vector<WorkPtr> works;
    std::vector<Message> messages;  // not yet started
  };

  // PyTorch wraps each argument in a list, with an entry for each local device.
  template <typename T>
  static T& only(std::vector<T>& list) {
    TORCH_CHECK_VALUE(list.size() == 1, "weft: a call takes one tensor from each rank, not ", list.size());
    return list[0];
  }

  static at::TensorList at_root(Lists& lists) { return lists.empty() ? at::TensorList() : only(lists); }

  static void check_pairs(const Tensors& outputs, const Tensors& inputs) {
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "weft: there are ", outputs.size(), " outputs for ", inputs.size(), " inputs");
  }

  // Returns a call's timeout in seconds, or 0 for the library's setting.
  double limit(Milliseconds own = c10d::kUnsetTimeout) const {
    return seconds_or(own, timeout_is_set_ ? 0 : seconds_or(timeout_, 0));
  }

  template <typename Opts>
  Call::Form form(const char* title, OpType type, const Opts& opts) {
    collectives_++;
    return {title, type, limit(opts.timeout), opts.asyncOp};
  }

  WorkPtr run(Call& call) {
    // A group that is split or shrunk is known by its name only later.
    if (!used_ && !used_.exchange(true)) tell_python("record");
    WorkPtr work = call.run();
    if (work && coalescing()) block_.works.push_back(work);
    return work;
  }

  bool coalescing() const { return coalescer_.load() == std::this_thread::get_id(); }

  Block take_block() {
    coalescer_ = std::thread::id();
    return std::exchange(block_, {});
  }

  // Like NCCL's back end, it gives no Work for a message that joins a batch.
  WorkPtr post(const Message& message) {
    if (!coalescing() || message.tensor.device().type() != batched_device) return transfer(message);
    block_.messages.push_back(message);
    return nullptr;
  }

  // Starts messages as one call.
  WorkPtr transfer(c10::ArrayRef<Message> messages) {
    Tensors tensors;
    for (const auto& message : messages) tensors.push_back(message.tensor);
    const Message& first = messages[0];
    Call::Form form{first.title, first.type, limit(), true, first.type == OpType::SEND ? WEFT_SEND_TAGGED : WEFT_RECV_TAGGED, first.peer};
    if (messages.size() > 1) form = {"weft:coalesced", OpType::COALESCED, limit(), true, Call::kBatches};
    Transfers call(comm_, form, tensors, tensors);
    for (const auto& [title, type, tensor, peer, tag] : messages) {
      type == OpType::SEND ? call.send(tensor, peer, tag) : call.recv(tensor, peer, tag);
    }
    return run(call);
  }

  template <typename Start>
  c10::intrusive_ptr<Backend> derive(Milliseconds timeout, double patience, Start start) {
    comm_->check_open();
    return c10::make_intrusive<Backend>(make_comm(patience, [&](Joining& joining) { return start(&joining.made); }), timeout);
  }

  // Calls a function of _backend.py with the group's name.
  void tell_python(const char* function) const {
    pybind11::gil_scoped_acquire gil;
    pybind11::module_::import("weft_torch._backend").attr(function)(getGroupUid());
  }

  const std::shared_ptr<Comm> comm_;
  std::atomic<Milliseconds> timeout_;
  const bool timeout_is_set_ = timeout_is_set();
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<bool> used_ = false;
  std::atomic<std::thread::id> coalescer_;
  Block block_;
  c10::weak_intrusive_ptr<c10d::Backend> last_split_{c10::intrusive_ptr<c10d::Backend>()};
};

}  // namespace weft_torch
