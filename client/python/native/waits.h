#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include <tensorbus/error.h>
#include <tensorbus/options.h>
#include <tensorbus/waits.h>

#include "client/python/native/support/gil.h"

namespace tensorbus::python {

using Seconds = std::chrono::duration<double>;

// The kernel is asked once for each thread, and again in a forked child, whose one thread is its main one.
inline bool is_main_thread() {
  thread_local bool is_main = syscall(SYS_gettid) == getpid();
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { is_main = true; });
  return is_main;
}

// Seconds, or the Pending of a call that is not to block.
using Patience = nb::handle;

// Calls `attempt(Timeout)` without the GIL. Python's signal handlers run only while it waits for the broker.
template <typename Attempt>
auto wait_once(Patience patience, const Attempt& attempt) {
  if (PyFloat_CheckExact(patience.ptr()) || PyLong_CheckExact(patience.ptr())) {
    const Timeout timeout = Seconds(nb::cast<double>(patience));
    const WithoutGil released;
    return attempt(timeout);
  }
  auto& pending = nb::cast<Pending&>(patience);
  const WithoutGil released;
  const Pending::Scope scope(pending);
  return attempt(pending.timeout());
}

// The same, but in the main thread a signal ends the attempt, so that Python's handlers can run. Unless one
// raises, the next attempt has the time that is left. An attempt gives up by throwing, or by an empty
// optional.
template <typename Attempt>
auto wait_for(Patience patience, const Attempt& attempt) {
  using Clock = std::chrono::steady_clock;
  double seconds = 0;
  if (!nb::try_cast(patience, seconds) || seconds <= 0 || !is_main_thread())
    return wait_once(patience, attempt);
  const auto deadline = Clock::now() + Seconds(seconds);
  // A signal that came just before the wait does not end it, so the first attempt is short.
  for (Seconds left(std::min(seconds, 0.05));; left = deadline - Clock::now()) {
    try {
      const WithoutGil released;
      if constexpr (requires { attempt(no_wait).has_value(); }) {
        if (auto result = attempt(Timeout(left).or_signal()); result || Clock::now() >= deadline)
          return result;
      } else {
        return attempt(Timeout(left).or_signal());
      }
    } catch (const Error& failure) {
      const bool gave_up = failure.code() == ErrorCode::timeout || failure.code() == ErrorCode::not_found;
      if (!gave_up || Clock::now() >= deadline) throw;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

}  // namespace tensorbus::python
