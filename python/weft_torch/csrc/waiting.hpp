// Waits that Python's signal handlers can end.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <limits>

namespace weft_torch {

using Seconds = std::chrono::duration<double>;

inline constexpr double kForever = std::numeric_limits<double>::infinity();

// Signal handlers run between two waits of this many seconds.
inline constexpr double kSlice = 0.05;

inline std::atomic<unsigned long> main_thread;

// The clock of Python's time.time, and of the kernel's time stamp on a signal.
inline double wall_time() { return Seconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

inline double steady_time() { return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Returns PyTorch's timeout in seconds, or `unset` for its two ways to give none.
inline double seconds_or(std::chrono::milliseconds timeout, double unset) {
  return timeout.count() > 0 ? Seconds(timeout).count() : unset;
}

inline void run_signal_handlers() {
  if (PyThread_get_thread_ident() != main_thread) return;
  pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw pybind11::error_already_set();
}

// Calls over(seconds), which waits that long at most, until it returns true or the time is up.
template <typename Over>
bool wait_until(double timeout, Over over) {
  const double deadline = steady_time() + timeout;
  for (double left = timeout; !over(std::clamp(left, 0.0, kSlice));) {
    left = deadline - steady_time();
    if (left <= 0) return false;
    run_signal_handlers();
  }
  return true;
}

// Lets other Python threads run, whether or not this one holds the GIL.
class WithoutGil {
 public:
  WithoutGil() : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
};

}  // namespace weft_torch
