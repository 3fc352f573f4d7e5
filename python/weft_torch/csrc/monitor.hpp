// The barrier in which rank 0 finds out who is late. Programs match its errors against Gloo's words.
#pragma once

#include "comm.hpp"

namespace weft_torch {

// Its messages are plain ones, which none of PyTorch's tagged ones can match.
inline std::shared_ptr<Request> start_signal(Comm& comm, weft_kind kind, int peer, double timeout) {
  auto request = std::make_shared<Request>();
  request->collective = false;
  comm.start(weft_call{.kind = kind, .root = peer, .timeout = timeout}, request);
  return request;
}

inline void pass_monitor(Comm& comm, double timeout) {
  try {
    comm.wait(*start_signal(comm, WEFT_SEND, 0, timeout));
    comm.wait(*start_signal(comm, WEFT_RECV, 0, timeout));
  } catch (const Error& error) {
    throw Error(error.code,
                c10::str("Rank ", comm.rank, " successfully reached monitoredBarrier, but received errors while waiting",
                         " for send/recv from rank 0: ", error.msg()),
                error.rank);
  }
}

inline void monitor(Comm& comm, std::chrono::milliseconds timeout, bool name_all) {
  const double seconds = Seconds(timeout).count(), deadline = steady_time() + seconds;
  const double backstop = 2 * seconds + 1;  // the library's timeout would name only one rank
  Requests arrivals;
  for (int peer = 1; peer < comm.size; peer++) arrivals.push_back(start_signal(comm, WEFT_RECV, peer, backstop));
  std::vector<int> late;
  std::string cause;
  for (int peer = 1; peer < comm.size && (name_all || late.empty()); peer++) {
    try {
      if (!comm.wait(*arrivals[peer - 1], deadline - steady_time())) late.push_back(peer);
    } catch (const Error& error) {
      int guilty = error.rank < 0 ? peer : error.rank;
      if (std::find(late.begin(), late.end(), guilty) == late.end()) late.push_back(guilty);
      cause = ": " + error.msg();
    }
  }
  if (late.empty()) {
    for (int peer = 1; peer < comm.size; peer++) comm.wait(*start_signal(comm, WEFT_SEND, peer, backstop));
    return;
  }
  auto text = c10::str(name_all ? "Ranks " : "Rank ", c10::Join(", ", late), " failed to pass monitoredBarrier in ",
                       timeout.count(), " ms", cause);
  if (timeout.count() == 0) text = "Rank 0 timed out in monitoredBarrier after 0 ms: " + text;
  lib.abort(comm.handle, text.c_str());
  comm.raise(std::make_exception_ptr(Error(WEFT_ERR_RANK, text, late[0])));
}

}  // namespace weft_torch
