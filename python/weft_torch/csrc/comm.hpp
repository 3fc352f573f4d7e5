// A communicator's life: its open calls, blocking in it, interrupting it and closing it.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>

#include "notifier.hpp"

namespace weft_torch {

// Blocking in the library is fastest, but only _interrupt.py can end that on Ctrl-C.
inline std::atomic<bool> may_block = false;

class Comm {
 public:
  static std::shared_ptr<Comm> open(weft_comm handle) {
    auto comm = std::make_shared<Comm>(handle);
    std::lock_guard lock(all_mutex_);
    std::erase_if(all_, [](const auto& other) { return other.expired(); });
    all_.push_back(comm);
    return comm;
  }

  // Returns this process's communicators, the newest first.
  static std::vector<std::shared_ptr<Comm>> all() {
    std::vector<std::shared_ptr<Comm>> found;
    if (lib.forked) return found;
    std::lock_guard lock(all_mutex_);
    for (auto comm = all_.rbegin(); comm != all_.rend(); comm++) {
      if (auto alive = comm->lock()) found.push_back(std::move(alive));
    }
    return found;
  }

  explicit Comm(weft_comm handle) : handle(handle), rank(check(lib.rank(handle))), size(check(lib.size(handle))) {}

  ~Comm() {
    if (lib.forked) new std::shared_ptr(notifier);  // destroying it would wait for the parent's thread
    try {
      close(0);
    } catch (const std::exception&) {  // nobody is left to tell
    }
  }

  const weft_comm handle;
  const int rank, size;
  const std::shared_ptr<Notifier> notifier = std::make_shared<Notifier>(handle);

  void check_open() const {
    refuse_if_forked();
    if (closed_) throw Error(WEFT_ERR_FAILED, "weft: the process group has been destroyed");
  }

  // Runs calls on this thread. It returns false, having done nothing, if they must be started.
  bool block(c10::ArrayRef<weft_call> calls) {
    if (!may_block || !begin_blocking()) return false;
    weft_result outcome = lib.batch(handle, calls.data(), calls.size(), WEFT_BLOCK);
    blocked_since_ = kForever;
    if (outcome < 0) raise(std::make_exception_ptr(last_error(outcome)));
    return true;
  }

  void start(c10::ArrayRef<weft_call> calls, const std::shared_ptr<Request>& request) {
    bool blocks = request->on_device && begin_blocking();  // to connect, or on a full stream
    request->comm = handle;
    request->handle = lib.batch(handle, calls.data(), calls.size(), WEFT_START);
    if (blocks) blocked_since_ = kForever;
    if (request->handle < 0) raise(std::make_exception_ptr(last_error(request->handle)));
    std::unique_lock lock(mutex_);
    open_.push_back(request);
    any_open_ = true;
    any_delivers_ = any_delivers_ || request->delivers;
    if (open_.size() > sweep_at_) {
      lock.unlock();
      sweep();
    }
  }

  // Waits for earlier collectives that write to host memory there. The library keeps its
  // calls in order, but not the copies that are made before and after them.
  void follow(const Span& span, bool copies) {
    if (!(copies ? any_open_ : any_delivers_)) return;
    for (const auto& earlier : open()) {
      if (earlier->collective && (copies || earlier->delivers) && span.meets(earlier->written)) wait(*earlier);
    }
  }

  // Returns false if the time is up. Raises if the call failed.
  bool wait(Request& request, double timeout = kForever) {
    // A message's own timeout runs while the library is waited in, and must not cut this one short.
    const double poll_from = !request.collective && timeout != kForever ? steady_time() + kSlice : kForever;
    auto over = [&](double seconds) { return steady_time() < poll_from ? request.advance(seconds) : poll(request, seconds); };
    if (!wait_until(timeout, over)) return false;
    if (auto error = request.error()) raise(error);
    if (request.collective && any_delivers_) sweep();  // after a barrier, earlier results are in place
    return true;
  }

  // Ends the calls that nobody has waited for, but that are over.
  void sweep() {
    if (!any_open_) return;
    Requests seen = open();  // it outlasts the lock, since freeing a tensor may take the GIL
    bool behind = false;     // a collective that is still open
    for (const auto& request : seen) {
      if (behind && request->collective) continue;
      behind |= !request->advance(0) && request->collective;
    }
    std::lock_guard lock(mutex_);
    std::erase_if(open_, [&](const auto& request) {
      if (!request->over()) return false;
      note(request->error(), request->on_device);
      if (request->is_captured_receive()) captured_.push_back(request);
      return true;
    });
    any_open_ = !open_.empty();
    any_delivers_ = std::any_of(open_.begin(), open_.end(), [](const auto& request) { return request->delivers; });
    sweep_at_ = 2 * open_.size() + 8;
  }

  // Returns what has broken the communicator, as far as its calls have shown.
  std::exception_ptr failure() {
    refuse_if_forked();
    sweep();
    ask_about_streams();
    std::lock_guard lock(mutex_);
    told_ = told_ || failure_;
    return failure_;
  }

  [[noreturn]] void raise(std::exception_ptr error) {
    {
      std::lock_guard lock(mutex_);
      note(error, false);
      told_ = told_ || failure_;
    }
    std::rethrow_exception(error);
  }

  // Returns the CUDA stream of the collectives, of the batches, or of one direction with one peer.
  c10::Stream stream(c10::Device device, weft_kind kind, int peer) {
    std::lock_guard lock(mutex_);
    auto key = std::tuple(device.index(), kind, peer);
    if (!streams_.contains(key)) {
      streams_.emplace(key, c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true));
    }
    return streams_.at(key);
  }

  // Aborts if the main thread, which is stuck, may be in a call that was made before that time.
  // PyTorch waits for a future or a stream without looking for signals.
  void interrupt(double pressed) {
    bool stuck = blocked_since_ < pressed;
    for (const auto& request : open()) {
      stuck |= (request->has_future() || request->awaited) && request->began < pressed && !request->advance(0);
    }
    if (stuck) lib.abort(handle, "interrupted by Ctrl-C");
  }

  // Gives open calls that many seconds, then fails them. Raises what only closing finds: last
  // calls that differed, a send that was lost, or a CUDA call's failure. A forked child does nothing.
  void close(double grace) {
    if (lib.forked || closed_.exchange(true)) return;
    WithoutGil unlocked;
    std::exception_ptr error;
    try {
      drain(grace);
      ask_about_streams();
    } catch (...) {
      error = std::current_exception();
    }
    if (weft_result outcome = lib.close(handle); outcome < 0 && !error) {
      error = std::make_exception_ptr(last_error(outcome));
    }
    for (const auto& request : open()) {
      while (!request->advance(kSlice)) {
      }
    }
    notifier->stop();
    sweep();
    if (!error && failed_on_device_ && !told_) error = failure_;
    if (error) std::rethrow_exception(error);
  }

 private:
  // Is like Request::advance, but the library sees no wait.
  static bool poll(Request& request, double seconds) {
    for (const double end = steady_time() + seconds; !request.advance(0);) {
      if (steady_time() >= end) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  }

  // Returns false if another thread is blocked.
  bool begin_blocking() {
    double idle = kForever;
    return blocked_since_.compare_exchange_strong(idle, wall_time());
  }

  // A graph's calls have no requests, and any other's may end after its stream has gone on.
  void ask_about_streams() {
    weft_result outcome = lib.error(handle);
    if (outcome == WEFT_OK || outcome == WEFT_ERR_ARGUMENT) return;  // or it is closed
    std::lock_guard lock(mutex_);
    note(std::make_exception_ptr(last_error(outcome)), true);
  }

  Requests open() {
    std::lock_guard lock(mutex_);
    return open_;
  }

  void note(const std::exception_ptr& error, bool on_device) {
    if (!error || failure_) return;
    try {
      std::rethrow_exception(error);
    } catch (const Error& e) {
      if (e.code != WEFT_ERR_RANK && e.code != WEFT_ERR_MISMATCH) return;
      failure_ = error;
      failed_on_device_ = on_device;
    } catch (...) {  // of a copy, which breaks nothing
    }
  }

  // A call that a stream waits for has been waited for, so only its own timeout ends it.
  void drain(double grace) {
    const double deadline = steady_time() + grace;
    for (const auto& request : open()) {
      wait_until(request->awaited ? kForever : deadline - steady_time(),
                 [&](double seconds) { return request->advance(seconds); });
    }
  }

  static inline std::mutex all_mutex_;
  static inline std::vector<std::weak_ptr<Comm>> all_;

  std::atomic<bool> closed_ = false, any_open_ = false, any_delivers_ = false;
  std::atomic<double> blocked_since_ = kForever;

  std::mutex mutex_;
  Requests open_;
  Requests captured_;
  size_t sweep_at_ = 8;
  std::exception_ptr failure_;
  bool failed_on_device_ = false, told_ = false;
  std::map<std::tuple<c10::DeviceIndex, weft_kind, int>, c10::Stream> streams_;
};

}  // namespace weft_torch
