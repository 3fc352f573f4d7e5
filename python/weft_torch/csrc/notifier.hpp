// Completes the futures of a group's collectives, and runs their callbacks in order.
#pragma once

#include <deque>
#include <future>
#include <thread>

#include "request.hpp"

namespace weft_torch {

class Notifier : public std::enable_shared_from_this<Notifier> {
 public:
  explicit Notifier(weft_comm comm) : comm_(comm) {}

  // Seconds for which a callback may hold the later ones back. It may be waiting for one of them.
  std::atomic<double> timeout = kForever;

  void add(std::shared_ptr<Request> request) {
    // A callback that waits for a call of its own, as PowerSGD's do, cannot leave it to this thread.
    if (current_ == this) return complete(*request);
    std::lock_guard lock(mutex_);
    queue_.push_back({std::move(request)});
    if ((serving_ || queue_.size() > 1) && !std::exchange(watching_, true)) {
      std::thread([self = shared_from_this()] { self->watch(); }).detach();
    }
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

  // Is every future's first callback. It holds the others back on a helper, since they may make calls.
  static void await_turn() {
    if (!turn_.valid()) return;
    const auto turn = std::move(turn_);
    uint64_t seen = 0;
    for (double waited = 0; turn.wait_for(Seconds(kSlice)) != std::future_status::ready; waited += kSlice) {
      if (uint64_t taken = current_->taken_; std::exchange(seen, taken) != taken) waited = 0;  // another callback's turn
      if (waited < current_->timeout) continue;
      // Out of their order, callbacks must make no calls.
      lib.abort(current_->comm_, "a future's callback did not return within the timeout; it must not wait for a later future's callback");
      return;
    }
  }

 private:
  // Seconds on one future, after which its callback may be waiting for a later one.
  static constexpr double kPatience = 0.5;

  // Completes a future ahead of its turn.
  struct Helper {
    std::promise<void> turn;
    std::thread thread;
  };

  struct Entry {
    std::shared_ptr<Request> request;
    std::unique_ptr<Helper> helper = nullptr;
  };

  static void complete(Request& request) {
    while (!request.advance(kSlice)) {
    }
    request.complete_future();
  }

  void serve() {
    current_ = this;
    pthread_setname_np(pthread_self(), "weft futures");
    while (auto entry = next()) {
      if (entry->helper) {
        entry->helper->turn.set_value();
        entry->helper->thread.join();
      } else {
        complete(*entry->request);
      }
    }
  }

  // Runs while futures are queued. Behind a slow callback, it gives them helpers one by one.
  void watch() {
    for (double stuck = 0;;) {
      const uint64_t before = taken_;
      std::this_thread::sleep_for(Seconds(kSlice));
      std::lock_guard lock(mutex_);
      watching_ = !queue_.empty();
      if (!watching_) return;
      stuck = taken_ == before && serving_ && serving_->over() ? stuck + kSlice : 0;
      auto entry = std::ranges::find(queue_, nullptr, [](const Entry& e) { return e.helper.get(); });
      if (stuck >= kPatience && entry != queue_.end()) help(*entry);
    }
  }

  void help(Entry& entry) {
    entry.helper = std::make_unique<Helper>();
    entry.helper->thread = std::thread([this, request = entry.request, turn = entry.helper->turn.get_future()]() mutable {
      current_ = this;
      turn_ = std::move(turn);
      complete(*request);
    });
  }

  std::optional<Entry> next() {
    std::unique_lock lock(mutex_);
    auto served = std::exchange(serving_, nullptr);
    lock.unlock();
    served.reset();  // freeing a tensor may take the GIL
    lock.lock();
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) {
      running_ = false;
      changed_.notify_all();
      return std::nullopt;
    }
    Entry entry = std::move(queue_.front());
    queue_.pop_front();
    serving_ = entry.request;
    taken_++;
    return entry;
  }

  static inline thread_local Notifier* current_ = nullptr;
  static inline thread_local std::future<void> turn_;

  const weft_comm comm_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> queue_;
  std::shared_ptr<Request> serving_;
  std::atomic<uint64_t> taken_ = 0;
  bool running_ = false, watching_ = false, stopping_ = false;
};

}  // namespace weft_torch
