#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>

#include <tensorbus/error.h>
#include <tensorbus/options.h>

#include "client/python/native/bindings.h"

namespace tensorbus::python {

using Seconds = std::chrono::duration<double>;

// Releases the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { resume(state_); }

 private:
  // During its exit, Python before 3.14 ends a daemon thread that asks for the GIL by unwinding its stack.
  // Out of a destructor, that would abort the process. So the thread sleeps until the end instead.
  [[gnu::noinline]] static void resume(PyThreadState* state) {
    struct Stay {
      bool is_unwinding = true;
      ~Stay() {
        while (is_unwinding) pause();  // NOLINT(bugprone-infinite-loop)
      }
    } stay;
    PyEval_RestoreThread(state);
    stay.is_unwinding = false;
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

using ReleasesGil = nb::call_guard<WithoutGil>;

// Calls `attempt(Timeout)` without the GIL. In the main thread a signal ends the attempt, so that Python's
// handlers can run. Unless one raises, the next attempt has the time that is left.
template <typename Attempt>
auto wait_for(double seconds, const Attempt& attempt) {
  using Clock = std::chrono::steady_clock;
  if (seconds <= 0 || gettid() != getpid()) {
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
