#pragma once

#include <algorithm>
#include <chrono>
#include <functional>

#include <tensorbus/options.h>

namespace tensorbus::detail {

using Clock = std::chrono::steady_clock;

inline constexpr Clock::time_point never = Clock::time_point::max();

// One timeout that several steps share.
class Countdown {
 public:
  explicit Countdown(Timeout timeout)
      : Countdown(timeout, timeout.duration() ? Clock::now() : Clock::time_point()) {}
  Countdown(Timeout timeout, Clock::time_point start) : timeout_(timeout), start_(start) {}

  [[nodiscard]] Timeout left() const {
    const auto duration = timeout_.duration();
    if (!duration) return timeout_;
    const Timeout rest = *duration - (Clock::now() - start_);
    return timeout_.ends_on_signal() ? rest.or_signal() : rest;
  }
  [[nodiscard]] bool is_over() const { return left().duration() == Clock::duration::zero(); }

 private:
  Timeout timeout_;
  Clock::time_point start_;
};

// The terms of a call that the broker may keep waiting.
struct Wait {
  Wait(Timeout timeout, std::function<bool()> is_its_handle_closed)
      : blocks(timeout.duration() != Clock::duration::zero()),
        ends_on_signal(timeout.ends_on_signal()),
        is_closed(std::move(is_its_handle_closed)) {
    if (const auto duration = timeout.duration()) deadline = Clock::now() + *duration;
  }

  [[nodiscard]] bool is_over() const {
    return !blocks || is_called_off || (deadline != never && Clock::now() >= deadline);
  }
  // A signal that comes while the thread is awake, between two sleeps, interrupts nothing. So after any
  // wake-up the wait ends soon, and its caller looks for itself.
  void note_wake_up(bool by_signal, Clock::time_point now) {
    if (ends_on_signal) deadline = std::min(deadline, now + std::chrono::milliseconds(by_signal ? 0 : 50));
  }

  Clock::time_point deadline = never;
  bool blocks;  // False if the broker is to answer at once.
  bool ends_on_signal;
  std::function<bool()> is_closed;  // The wait ends once this is true. It runs under the connection's lock.
  bool is_called_off = false;       // By another thread, for a wait at a board.
  bool cancelled = false;           // Set once the broker has been told to stop waiting.
};

}  // namespace tensorbus::detail
