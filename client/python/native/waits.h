#pragma once

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include <tensorbus/error.h>
#include <tensorbus/options.h>

#include "client/python/native/support/gil.h"

namespace tensorbus::python {

using Seconds = std::chrono::duration<double>;

// The kernel is asked once for each thread, and again in a forked child, whose one thread is its main one.
inline bool is_main_thread() {
  thread_local bool is_main = gettid() == getpid();
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { is_main = true; });
  return is_main;
}

// Calls `attempt(Timeout)` without the GIL. In the main thread a signal ends the attempt, so that Python's
// handlers can run. Unless one raises, the next attempt has the time that is left.
template <typename Attempt>
auto wait_for(double seconds, const Attempt& attempt) {
  using Clock = std::chrono::steady_clock;
  if (seconds <= 0 || !is_main_thread()) {
    const WithoutGil released;
    return attempt(Timeout(Seconds(seconds)));
  }
  const auto deadline = Clock::now() + Seconds(seconds);
  // A signal that came just before the wait does not end it, so the first attempt is short.
  for (Seconds left(std::min(seconds, 0.05));; left = deadline - Clock::now()) {
    try {
      const WithoutGil released;
      return attempt(Timeout(left).or_signal());
    } catch (const Error& failure) {
      const bool gave_up = failure.code() == ErrorCode::timeout || failure.code() == ErrorCode::not_found;
      if (!gave_up || Clock::now() >= deadline) throw;
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

}  // namespace tensorbus::python
