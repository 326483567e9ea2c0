#pragma once

#include <tensorbus/error.h>

#include "client/src/link/lock.h"

namespace tensorbus::detail {

// The broker crashed during this piece of work, and the connection has rejoined its successor.
class Crash : public Error {
 public:
  Crash()
      : Error(ErrorCode::broker_lost,
              "the broker crashed and has restarted, so queued values may be lost. Calls work again.") {}
};

// For work that can be done again. The limit is for a request that is itself what crashes the broker.
template <typename Work>
auto despite_crashes(const Work& work) UNCHECKED_LOCKING {
  constexpr int most_attempts = 100;
  for (int attempt = 1; attempt < most_attempts; ++attempt) {
    try {
      return work();
    } catch (const Crash&) {
      continue;
    }
  }
  return work();
}

}  // namespace tensorbus::detail
