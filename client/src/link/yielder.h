#pragma once

#include <sched.h>

#include <algorithm>

#include "client/src/link/lock.h"
#include "client/src/link/wait.h"

namespace tensorbus::detail {

// A wake-up costs far more than a message. So a wait first yields for about that long, while that has lately
// paid. A plain spin would keep a peer on the same core from running.
class Yielder {
 public:
  // Calls `sleep` unless `is_ready` comes to hold, both without the lock. Returns the time at its end.
  template <typename Condition, typename Sleep>
  Clock::time_point wait(ConnectionMutex& mutex, Clock::time_point deadline, const Condition& is_ready,
                         const Sleep& sleep) REQUIRES(connection_lock) {
    const Clock::time_point start = Clock::now();
    const bool yields = was_last_wait_short_ && start >= no_yield_before_;
    const Clock::time_point until = yields ? std::min(start + longest_yielding, deadline) : start;
    Clock::time_point now = start;
    Clock::duration yielded{};
    bool has_come = false;
    {
      const Unlocked unlocked(mutex);
      for (; now < until && !(has_come = is_ready()); now = Clock::now()) sched_yield();
      yielded = now - start;
      if (!has_come) {
        sleep();
        now = Clock::now();
      }
    }
    was_last_wait_short_ = now - start < longest_short_wait || now - start < yielded + longest_yielding;
    if (yielded > time_slice)
      no_yield_before_ = now + rest_for_a_lost_slice * std::min(yielded, 10 * time_slice);
    return now;
  }

 private:
  static constexpr Clock::duration longest_yielding = std::chrono::microseconds(100);
  // It is longer than a round trip in which both sides sleep, or they would never stop sleeping.
  static constexpr Clock::duration longest_short_wait = std::chrono::microseconds(250);
  // A thread that yields to a busy one waits out that one's time slice, which one that sleeps does not.
  static constexpr Clock::duration time_slice = std::chrono::milliseconds(1);
  static constexpr int rest_for_a_lost_slice = 20;

  bool was_last_wait_short_ = true;
  Clock::time_point no_yield_before_{};
};

}  // namespace tensorbus::detail
