#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "client/src/link/event_flag.h"
#include "proto/ids.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// The calls of one event loop that are worth another try. The connection's lock guards it.
struct ReadyList {
  void add(std::uint64_t token) {
    tokens.push_back(token);
    wake();
  }
  void add_all() {
    has_all = true;
    wake();
  }
  void wake() {
    if (!is_being_taken) flag.raise();
  }

  EventFlag flag;
  std::vector<std::uint64_t> tokens;
  bool has_all = false;
  bool is_being_taken = false;
};

// Where a call is left that no thread waits for. While a thread has one, its Link posts a request, notes it
// here and throws would_block. The same code then runs again from its start, and finds the reply.
struct ParkedCall {
  // Null unless this thread is in a Pending::Scope.
  static ParkedCall*& of_this_thread() {
    thread_local ParkedCall* current = nullptr;
    return current;
  }

  std::function<void()> wake;
  proto::RequestId id = 0;  // 0 if no request is out.
  wire::Request::BodyCase body = wire::Request::BODY_NOT_SET;
  proto::HandleId source = 0;
  bool will_be_woken = false;  // This run has left off at a wait.
  // This run has got its reply. What is left must not be run again, and so may wait in the rare case.
  bool has_resumed = false;
};

}  // namespace tensorbus::detail
