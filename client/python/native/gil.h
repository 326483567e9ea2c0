// Every call into Python, and every wait for the GIL, goes through here.
#pragma once

#include <unistd.h>

#include "client/python/native/bindings.h"

namespace tensorbus::python {

// During its exit, Python before 3.14 ends a daemon thread that asks for the GIL by unwinding its stack.
// That would free objects without the GIL, or abort the process. So the thread sleeps until the end instead.
template <typename Action>
[[gnu::noinline]] void without_unwinding(const Action& action) {
  struct Stay {
    bool is_unwinding = true;
    ~Stay() {
      while (is_unwinding) pause();  // NOLINT(bugprone-infinite-loop)
    }
  } stay;
  action();
  stay.is_unwinding = false;
}

// Releases the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    without_unwinding([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using ReleasesGil = nb::call_guard<WithoutGil>;

template <typename... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
  PyObject* result = nullptr;
  without_unwinding(
      [&] { result = PyObject_CallFunctionObjArgs(function.ptr(), arguments.ptr()..., nullptr); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace tensorbus::python
