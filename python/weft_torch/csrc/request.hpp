// A call that has been started: its memory, its outcome and its future.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <condition_variable>
#include <list>
#include <mutex>

#include "types.hpp"
#include "waiting.hpp"

namespace weft_torch {

using Future = c10::ivalue::Future;

// A result that is copied into the caller's tensor once it has come.
struct Delivery {
  Tensor to, from;
};

inline void deliver(const std::vector<Delivery>& deliveries) {
  at::AutoDispatchBelowADInplaceOrView raw;  // the tensors may need gradients, or be inference tensors
  for (const auto& [to, from] : deliveries) to.copy_(from.view(to.sizes()));
}

struct Receive {
  size_t expected;  // in elements
  weft_status status{-1, 0, 0};
};

// The profiler's event for one call. It may end on another thread.
class ProfilerEvent {
 public:
  ProfilerEvent() = default;
  ProfilerEvent(const char* title, at::TensorList inputs) {
    if (!title || !at::hasCallbacks()) return;
    auto event = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
    if (!event->isActive()) return;
    event->_setAsync();
    std::vector<c10::IValue> values(inputs.begin(), inputs.end());
    event->before(title, c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
    end_ = at::wrapPropagateTLSState([event] { event->end(); });
  }

  void end() {
    if (auto end = std::exchange(end_, nullptr)) end();
  }

 private:
  std::function<void()> end_;
};

// Its group keeps it until it is over, even if the caller drops the Work.
class Request : public std::enable_shared_from_this<Request> {
 public:
  // These are set before any other thread sees it.
  weft_comm comm = 0;
  weft_result handle = 0;
  bool collective = true;
  bool on_device = false;
  bool delivers = false;
  double began = wall_time();
  Spans written;
  std::vector<c10::Storage> memory;
  std::vector<Delivery> deliveries;
  ProfilerEvent event;
  std::list<Receive> receives;  // the library holds their addresses

  std::atomic<bool> awaited = false;  // by a CUDA stream

  bool over() const { return over_; }
  // A CUDA graph has captured this receive, and each replay will write its status.
  bool is_captured_receive() const { return over_ && !receives.empty() && !received_ && !error_; }
  bool has_future() const { return has_future_; }
  std::exception_ptr error() const { return over_ ? error_ : nullptr; }

  // Waits about that many seconds at most, and returns whether the call is over.
  bool advance(double seconds) {
    if (over_) return true;
    std::unique_lock lock(advancing_, std::try_to_lock);
    if (!lock && !lock.try_lock_for(Seconds(seconds))) return over_;
    if (over_) return true;
    if (has_callback_) return called_back_.wait_for(lock, Seconds(seconds), [&] { return over(); });
    weft_result outcome = lib.wait(handle, seconds);
    if (outcome <= 0) finish(outcome, lock);
    return outcome <= 0;
  }

  void set_future(c10::intrusive_ptr<Future> future, Tensors value) {
    future_ = std::move(future);
    value_ = std::move(value);
    has_future_ = true;
  }

  // Follows the end of the call. The first thread to come runs the future's callbacks.
  void complete_future() {
    if (!has_future_ || completing_.exchange(true)) return;
    auto future = std::move(future_);
    auto value = std::move(value_);
    if (error_) return future->setError(error_);
    future->markCompleted(std::move(value));
  }

  // Has the library end the call and complete the future. Unlike a wait, that starts no
  // message's timeout.
  void complete_in_background() {
    {
      std::lock_guard lock(advancing_);
      has_callback_ = !over_;
    }
    if (!has_callback_) return complete_future();
    lib.on_done(handle, call_back, new std::shared_ptr(shared_from_this()));
  }

 private:
  static void call_back(void* user, weft_result outcome) {
    std::unique_ptr<std::shared_ptr<Request>> owner(static_cast<std::shared_ptr<Request>*>(user));
    Request& request = **owner;
    std::unique_lock lock(request.advancing_);
    request.finish(outcome, lock);
    request.called_back_.notify_all();
    request.complete_future();
  }

  void finish(weft_result outcome, std::unique_lock<std::timed_mutex>& lock) {
    // Freeing a tensor may take the GIL, so these outlast the lock.
    auto held = std::move(memory);
    auto copies = std::move(deliveries);
    try {
      check(outcome);
      for (const auto& receive : receives) check_length(receive);
      if (delivers) deliver(copies);
      event.end();
    } catch (...) {
      error_ = std::current_exception();
      event.end();
    }
    over_ = true;
    lock.unlock();
  }

  // The library lets a tagged message be shorter than its receive.
  void check_length(const Receive& receive) {
    const auto& [expected, status] = receive;
    received_ = status.rank >= 0;
    if (!received_ || size_t(status.count) == expected) return;
    auto text = c10::str("mismatched calls: rank ", status.rank, " sent ", status.count, " elements with tag ",
                         status.tag, ", but rank ", lib.rank(comm), " expected ", expected);
    lib.abort(comm, text.c_str());
    throw Error(WEFT_ERR_MISMATCH, text);
  }

  std::timed_mutex advancing_;
  std::condition_variable_any called_back_;
  bool has_callback_ = false, received_ = false;
  std::exception_ptr error_;
  std::atomic<bool> over_ = false;

  c10::intrusive_ptr<Future> future_;
  Tensors value_;
  std::atomic<bool> has_future_ = false, completing_ = false;
};

using Requests = std::vector<std::shared_ptr<Request>>;

}  // namespace weft_torch
