// Makes communicators: through one of PyTorch's stores, the launcher, or another communicator.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <cstdlib>
#include <cstring>

#include "comm.hpp"

namespace weft_torch {

// WEFT_TIMEOUT takes the place of a group's timeout.
inline bool timeout_is_set() {
  const char* value = std::getenv("WEFT_TIMEOUT");
  return value && *value;
}

// What the library uses while it makes a communicator.
struct Joining {
  weft_comm made = 0;
  c10::intrusive_ptr<c10d::Store> store;
  std::string store_failure;

  static int64_t set(void* user, const char* key, const void* value, size_t size) {
    return static_cast<Joining*>(user)->with_store([&](c10d::Store& store) -> int64_t {
      auto* bytes = static_cast<const uint8_t*>(value);
      store.set(key, std::vector(bytes, bytes + size));
      return 0;
    });
  }

  static int64_t get(void* user, const char* key, void* value, size_t capacity) {
    return static_cast<Joining*>(user)->with_store([&](c10d::Store& store) -> int64_t {
      if (!store.check({key})) return WEFT_STORE_MISSING;
      auto found = store.get(key);
      std::memcpy(value, found.data(), std::min(found.size(), capacity));
      return found.size();
    });
  }

  template <typename Use>
  int64_t with_store(Use use) {
    try {
      return use(*store);
    } catch (const c10::Error& error) {
      store_failure = error.what_without_backtrace();
    } catch (const std::exception& error) {
      store_failure = error.what();
    }
    return WEFT_STORE_FAILED;
  }
};

// Waits for the request that start(Joining&) returns, and cancels it when the time is up.
template <typename Start>
std::shared_ptr<Comm> make_comm(double timeout, Start start) {
  refuse_if_forked();
  WithoutGil unlocked;
  auto joining = std::make_unique<Joining>();
  weft_result result = start(*joining);
  auto over = [&](double seconds) {
    result = lib.wait(result, seconds);
    return result <= 0;
  };
  bool late = false;
  try {
    late = !wait_until(timeout, over);
    if (late) lib.cancel(result);
    wait_until(kForever, over);
  } catch (...) {
    lib.cancel(result);
    if (!over(2)) {
      joining.release();  // the library may yet use it
    } else if (result == WEFT_OK) {
      lib.close(joining->made);
    }
    throw;
  }
  if (result == WEFT_OK) return Comm::open(joining->made);
  Error error = last_error(result);
  auto text = late ? c10::str("weft: gave up after ", timeout, " s: ", error.msg()) : error.msg();
  if (!joining->store_failure.empty()) text += ": " + joining->store_failure;
  throw Error(error.code, text, error.rank);
}

// With a size of 0, the launcher says where the job is.
inline std::shared_ptr<Comm> join(c10::intrusive_ptr<c10d::Store> store, const std::string& address, int rank,
                                  int size, double timeout, bool newcomer) {
  return make_comm(kForever, [&](Joining& joining) {
    auto setting = c10::str("WEFT_TIMEOUT=", int64_t(timeout * 1000), "ms");
    const char* settings[] = {timeout_is_set() ? nullptr : setting.c_str(), nullptr};
    weft_store functions{&joining, Joining::set, Joining::get};
    weft_config config{.rank = rank, .size = size, .settings = settings};
    if (size > 1) {  // with these, one rank would listen for newcomers
      joining.store = store;
      config.store = &functions;
      config.address = address.empty() ? nullptr : address.c_str();
    }
    return (newcomer ? lib.join_running : lib.join)(&config, &joining.made, WEFT_START);
  });
}

}  // namespace weft_torch
