#include "client/src/lanes/board_waiter.h"

#include <sched.h>

#include <algorithm>

namespace tensorbus::detail {

void BoardWaiter::wait(ConnectionMutex& mutex, const Seat::Sight& sight, proto::Bell& bell, Wait& wait,
                       Clock::time_point until) {
  using namespace std::chrono_literals;
  constexpr auto longest_yielding = 100us;
  // It is longer than a round trip in which both sides sleep, or they would never stop sleeping.
  constexpr auto longest_short_wait = 250us;
  // A thread that yields to a busy one waits out that one's time slice, which one that sleeps does not.
  constexpr auto time_slice = 1ms;
  constexpr int rest_for_a_lost_slice = 20;

  until = std::min(until, wait.deadline);
  const Clock::time_point start = Clock::now();
  const bool yields = was_last_wait_short_ && start >= no_yield_before_;
  const std::uint32_t rings = bell.rings();
  const auto has_changed = [&] { return sight.has_changed() || bell.rings() != rings; };
  Clock::time_point now = start;
  Clock::duration yielded{};
  bool signalled = false;
  {
    const Unlocked unlocked(mutex);
    for (; yields && !has_changed() && now < std::min(start + longest_yielding, until); now = Clock::now())
      sched_yield();
    yielded = now - start;
    if (!has_changed()) {
      signalled = bell.sleep(rings, until, has_changed);
      now = Clock::now();
    }
  }
  was_last_wait_short_ = now - start < longest_short_wait || (yields && now - start == yielded);
  if (yielded > time_slice)
    no_yield_before_ = now + rest_for_a_lost_slice * std::min<Clock::duration>(yielded, 10ms);
  wait.note_wake_up(signalled, now);
}

}  // namespace tensorbus::detail
