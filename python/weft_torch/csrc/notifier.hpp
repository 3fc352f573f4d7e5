// Completes the futures of a group's collectives, in order, on one thread.
#pragma once

#include <deque>
#include <thread>

#include "request.hpp"

namespace weft_torch {

class Notifier : public std::enable_shared_from_this<Notifier> {
 public:
  void add(std::shared_ptr<Request> request) {
    // A callback that waits for a call of its own, as PowerSGD's do, cannot leave it to this thread.
    if (current_ == this) return complete(*request);
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(request));
    if (!std::exchange(running_, true)) std::thread([self = shared_from_this()] { self->serve(); }).detach();
    changed_.notify_all();
  }

  // The communicator must be closed, so that every call ends.
  void stop() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
    if (current_ != this) changed_.wait(lock, [&] { return !running_; });
  }

 private:
  static void complete(Request& request) {
    while (!request.advance(kSlice)) {
    }
    request.complete_future();
  }

  void serve() {
    current_ = this;
    pthread_setname_np(pthread_self(), "weft futures");
    while (auto request = next()) complete(*request);
  }

  std::shared_ptr<Request> next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) {
      running_ = false;
      changed_.notify_all();
      return nullptr;
    }
    auto request = std::move(queue_.front());
    queue_.pop_front();
    return request;
  }

  static inline thread_local Notifier* current_ = nullptr;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Request>> queue_;
  bool running_ = false, stopping_ = false;
};

}  // namespace weft_torch
