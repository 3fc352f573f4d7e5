// libweft's functions, and its errors as exceptions.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

#include <string>

#include "../weft.h"

namespace weft_torch {

// Python sees it as a WeftError, a MismatchError or a RankError, by its code.
struct Error : c10::DistBackendError {
  Error(weft_result code, std::string text, int rank = -1)
      : c10::DistBackendError(std::move(text)), code(code), rank(rank) {}

  weft_result code;
  int rank;
};

#define WEFT_FUNCTIONS(F)                                                                  \
  F(abort) F(batch) F(cancel) F(close) F(error) F(grow) F(join) F(join_running)            \
  F(last_error) F(last_error_rank) F(member) F(on_done) F(rank) F(shares_gpu) F(shrink)    \
  F(size) F(subgroup) F(timeout) F(wait) F(waiting)

// The library is loaded with the first group, so that until then a parent can fork its ranks.
struct Library {
#define WEFT_DECLARE(name) decltype(&weft_##name) name = nullptr;
  WEFT_FUNCTIONS(WEFT_DECLARE)

  bool forked = false;  // since it was loaded: other threads, and their locks, are lost
};

inline Library lib;

// Returns why the file cannot be used, or nothing.
inline std::string load_library(const std::string& path) {
  if (lib.batch) return "";
  void* file = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!file) return dlerror();
  auto version = reinterpret_cast<decltype(&weft_abi_version)>(dlsym(file, "weft_abi_version"));
  if (!version) return dlerror();
  if (version() != WEFT_ABI_VERSION) {
    return c10::str("it has ABI version ", version(), ", not ", WEFT_ABI_VERSION);
  }
  Library found;
#define WEFT_FIND(name)                                                              \
  found.name = reinterpret_cast<decltype(found.name)>(dlsym(file, "weft_" #name));   \
  if (!found.name) return dlerror();
  WEFT_FUNCTIONS(WEFT_FIND)
  lib = found;
  pthread_atfork(nullptr, nullptr, [] { lib.forked = true; });
  return "";
}

// Opaque types below this number stand for dtypes, and the rest for the dimensions of an expanded tensor.
inline constexpr int kExpanded = 64;
static_assert(int(at::ScalarType::Undefined) <= kExpanded);

// Puts the library's words into PyTorch's.
inline std::string reworded(std::string text) {
  auto replace = [&](const std::string& from, const std::string& to) {
    for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size()) {
      text.replace(at, from.size(), to);
    }
  };
  replace("the call's timeout", "the timeout of the call or its group");
  replace("context canceled", "its time was up");
  for (int n = 0; n < int(at::ScalarType::Undefined); n++) {
    replace(c10::str("opaque(", n, ")"), c10::str(at::ScalarType(n), " bytes"));
  }
  for (int d = 0; d < kExpanded; d++) {
    replace(c10::str("AllGather(0 x opaque(", kExpanded + d, "))"), c10::str("AllReduce(expanded in dimension ", d, ")"));
  }
  return text;
}

// Returns the error of the call that this thread has just made.
inline Error last_error(weft_result code) {
  return Error(code, reworded(lib.last_error()), lib.last_error_rank());
}

inline weft_result check(weft_result result) {
  if (result < 0) throw last_error(result);
  return result;
}

// It comes before any lock is taken.
inline void refuse_if_forked() {
  if (lib.forked) check(lib.rank(0));
}

}  // namespace weft_torch
