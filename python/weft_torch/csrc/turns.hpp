// Waits for a CUDA stream that let a shared GPU change hands.
//
// Processes take turns on a GPU, and one with a stream that waits for an event keeps its turn, of
// some 2 ms, to the end. A call needs the peers to have a turn at each of its steps. A wait for
// a word in memory gives the turn up, so one of those goes before the event's.
#pragma once

#include <dlfcn.h>

#include <c10/core/Stream.h>

#include <mutex>
#include <unordered_map>

namespace weft_torch {

// A place in a stream. Since an event keeps the order, any failure here only costs time.
class Mark {
 public:
  Mark() = default;

  explicit Mark(c10::Stream stream) {
    static std::mutex mutex;
    static std::unordered_map<c10::Stream, Mark> latest;  // a word is never freed: a wait may outlast its group
    std::lock_guard lock(mutex);
    Mark& last = latest[stream];
    if (!last.word_ && !last.allocate()) return;
    if (driver().write(stream.native_handle(), last.word_, last.value_ + 1, 0) != 0) return;
    last.value_++;
    *this = last;
  }

  void block(c10::Stream stream) const {
    if (word_) driver().wait(stream.native_handle(), word_, value_, 0);  // until it is at least that
  }

 private:
  struct Driver {
    using Operation = int (*)(void* stream, uint32_t* word, uint32_t value, unsigned flags);
    using Allocate = int (*)(uint32_t** memory, size_t bytes, unsigned flags);

    void* file = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    Operation write = reinterpret_cast<Operation>(dlsym(file, "cuStreamWriteValue32_v2"));
    Operation wait = reinterpret_cast<Operation>(dlsym(file, "cuStreamWaitValue32_v2"));
    Allocate allocate = reinterpret_cast<Allocate>(dlsym(file, "cuMemHostAlloc"));
  };

  static const Driver& driver() {
    static const Driver found;
    return found;
  }

  bool allocate() {
    constexpr unsigned kPortableAndMapped = 3;
    if (!driver().write || !driver().wait || driver().allocate(&word_, sizeof *word_, kPortableAndMapped) != 0) return false;
    *word_ = 0;
    return true;
  }

  uint32_t* word_ = nullptr;
  uint32_t value_ = 0;
};

}  // namespace weft_torch
