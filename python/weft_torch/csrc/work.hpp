// What PyTorch gets for a call.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "comm.hpp"
#include "turns.hpp"

namespace weft_torch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

inline c10::intrusive_ptr<Future> future_of_tensors(std::vector<c10::Device> devices = {}) {
  return c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
}

// A call that has succeeded.
class FinishedWork : public c10d::Work {
 public:
  FinishedWork(int rank, c10d::OpType type, at::TensorList outputs) : Work(rank, type), outputs_(outputs.vec()) {}

  bool isCompleted() override { return true; }
  bool wait(std::chrono::milliseconds) override {
    synchronize();
    return true;
  }
  Tensors result() override { return outputs_; }

  c10::intrusive_ptr<Future> getFuture() override {
    auto future = future_of_tensors();
    future->markCompleted(outputs_);
    return future;
  }

 private:
  Tensors outputs_;
};

// A started call on host memory.
class HostWork : public c10d::Work {
 public:
  HostWork(std::shared_ptr<Comm> comm, c10d::OpType type, std::shared_ptr<Request> request, at::TensorList outputs)
      : Work(comm->rank, type), comm_(std::move(comm)), request_(std::move(request)), outputs_(outputs.vec()) {}

  bool isCompleted() override {
    refuse_if_forked();
    WithoutGil unlocked;  // for the copies
    return request_->advance(0);
  }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return request_->error(); }
  void abort() override { lib.abort(comm_->handle, "a call was aborted"); }

  // After a timeout, the call is still running.
  bool wait(std::chrono::milliseconds timeout) override {
    await(timeout);
    request_->complete_future();
    while (request_->has_future() && !future_->completed()) std::this_thread::yield();
    synchronize();
    return true;
  }

  int sourceRank() const override {
    TORCH_CHECK_VALUE(opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE,
                      "weft: only a receive has a source");
    await(kNoTimeout);
    return request_->receives.front().status.rank;
  }

  Tensors result() override {
    wait(kNoTimeout);
    return outputs_;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    refuse_if_forked();
    WithoutGil unlocked;
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    future_ = future_of_tensors();
    future_->addCallback([](Future&) { Notifier::await_turn(); }, false);
    request_->set_future(future_, outputs_);
    lock.unlock();
    if (request_->advance(0)) {
      request_->complete_future();
    } else if (request_->collective) {
      comm_->notifier->add(request_);
    } else {
      request_->complete_in_background();
    }
    return future_;
  }

 protected:
  void await(std::chrono::milliseconds timeout) const {
    refuse_if_forked();
    WithoutGil unlocked;
    if (comm_->wait(*request_, seconds_or(timeout, kForever))) return;
    throw Error(WEFT_ERR_FAILED, c10::str("weft: wait timed out after ", timeout.count(), " ms; the call is still running"));
  }

  std::shared_ptr<Comm> comm_;
  std::shared_ptr<Request> request_;
  Tensors outputs_;
  c10::intrusive_ptr<Future> future_;
};

// A call that is enqueued on one of the group's CUDA streams. As with NCCL, waiting for it or
// for its future makes the current stream wait, and not the host.
class DeviceWork : public HostWork {
 public:
  DeviceWork(std::shared_ptr<Comm> comm, c10d::OpType type, std::shared_ptr<Request> request, at::TensorList outputs,
             c10::Stream stream)
      : HostWork(std::move(comm), type, std::move(request), outputs), stream_(stream), end_(stream.device_type()) {
    end_.record(stream);
    // A captured call is over at once.
    if (request_->collective && lib.shares_gpu(comm_->handle) > 0 && !request_->advance(0)) mark_ = Mark(stream);
  }

  bool isCompleted() override { return HostWork::isCompleted() && end_.query(); }

  void synchronize() override {
    request_->awaited = true;
    mark_.block(current_stream());
    end_.block(current_stream());
    Work::synchronize();
  }

  void blockCurrentStream() override { synchronize(); }

  // With a timeout, the host waits too.
  bool wait(std::chrono::milliseconds timeout) override {
    refuse_if_forked();
    synchronize();
    if (timeout != kNoTimeout || request_->advance(0)) await(timeout);
    return true;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    std::lock_guard lock(mutex_);
    if (future_) return future_;
    future_ = future_of_tensors({stream_.device()});
    request_->awaited = true;
    mark_.block(current_stream());  // now, since a future's own wait is for an event
    c10::StreamGuard guard(stream_);  // the future records its own event there
    future_->markCompleted(outputs_);
    return future_;
  }

 private:
  c10::Stream current_stream() const { return c10::impl::VirtualGuardImpl(stream_.device_type()).getStream(stream_.device()); }

  c10::Stream stream_;
  c10::Event end_;
  Mark mark_;  // only where ranks share the GPU
};

// Several calls, waited for as one.
class CoalescedWork : public c10d::Work {
 public:
  CoalescedWork(int rank, std::vector<WorkPtr> parts) : Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override {
    return std::all_of(parts_.begin(), parts_.end(), [](const WorkPtr& part) { return part->isCompleted(); });
  }

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& part : parts_) part->wait(timeout);
    return true;
  }

 private:
  std::vector<WorkPtr> parts_;
};

}  // namespace weft_torch
