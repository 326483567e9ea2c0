#pragma once

#include "client/src/lanes/seat.h"
#include "client/src/link/lock.h"
#include "client/src/link/wait.h"

namespace tensorbus::detail {

// Waits for a change on a board, without the lock. A wake-up costs far more than a message, so it first
// yields for about that long, while that has lately paid. A plain spin would keep a peer on the same core
// from running.
class BoardWaiter {
 public:
  // It returns by `until`, and may return early. A signal may bring the wait's deadline forward.
  void wait(ConnectionMutex& mutex, const Seat::Sight& sight, proto::Bell& bell, Wait& wait,
            Clock::time_point until = never) REQUIRES(connection_lock);

 private:
  bool was_last_wait_short_ = true;
  Clock::time_point no_yield_before_{};
};

}  // namespace tensorbus::detail
