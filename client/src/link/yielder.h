#pragma once

#include <sched.h>

#include <algorithm>

#include "client/src/link/lock.h"
#include "client/src/link/wait.h"

namespace tensorbus::detail {

// A wake-up costs far more than a message. So a wait first spins and then yields, each while that has lately
// paid. A spin pays only if the peer is on another core, and a yield only if no busy thread is on this one.
class Yielder {
 public:
  // Calls `sleep` unless `is_ready` comes to hold, both without the lock. Returns the time at its end.
  template <typename Condition, typename Sleep>
  Clock::time_point wait(ConnectionMutex& mutex, Clock::time_point deadline, const Condition& is_ready,
                         const Sleep& sleep) REQUIRES(connection_lock) {
    const Clock::time_point start = Clock::now();
    const bool spins = was_last_wait_short_ && waits_until_spin_ == 0;
    const bool yields = was_last_wait_short_ && start >= no_yield_before_;
    Clock::time_point now = start;
    const auto comes_within = [&](Clock::duration longest, const auto& between_looks) {
      for (; now < std::min(start + longest, deadline); now = Clock::now()) {
        if (is_ready()) return true;
        between_looks();
      }
      return false;
    };
    bool has_come_in_spin = false;
    Clock::duration awake{};
    {
      const Unlocked unlocked(mutex);
      has_come_in_spin = spins && comes_within(longest_spin, [] {});
      const bool has_come = has_come_in_spin || (yields && comes_within(longest_yielding, sched_yield));
      awake = now - start;
      if (!has_come) {
        sleep();
        now = Clock::now();
      }
    }
    if (spins) {
      rest_from_spins_ = has_come_in_spin ? 0 : std::min(2 * rest_from_spins_ + 1, longest_rest_from_spins);
      waits_until_spin_ = rest_from_spins_;
    } else if (waits_until_spin_ > 0) {
      --waits_until_spin_;
    }
    was_last_wait_short_ = now - start < longest_short_wait || now - start < awake + longest_yielding;
    if (awake > time_slice) no_yield_before_ = now + rest_for_a_lost_slice * std::min(awake, 10 * time_slice);
    return now;
  }

 private:
  static constexpr Clock::duration longest_spin = std::chrono::microseconds(25);
  static constexpr int longest_rest_from_spins = 127;  // In waits.
  static constexpr Clock::duration longest_yielding = std::chrono::microseconds(100);
  // It is longer than a round trip in which both sides sleep, or they would never stop sleeping.
  static constexpr Clock::duration longest_short_wait = std::chrono::microseconds(250);
  // A thread that yields to a busy one waits out that one's time slice, which one that sleeps does not.
  static constexpr Clock::duration time_slice = std::chrono::milliseconds(1);
  static constexpr int rest_for_a_lost_slice = 20;

  bool was_last_wait_short_ = true;
  int rest_from_spins_ = 0;
  int waits_until_spin_ = 0;
  Clock::time_point no_yield_before_{};
};

}  // namespace tensorbus::detail
