// Every call into Python, and every wait for the GIL, goes through here.
#pragma once

#include <unistd.h>

#include "client/python/native/support/bindings.h"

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

// Takes the GIL for a scope, inside one that has released it.
class WithGil {
 public:
  WithGil() {
    without_unwinding([this] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

// For a function of Python's C API that may run Python code, and that returns a new reference or null.
template <typename Function>
nb::object call_python(const Function& function) {
  PyObject* result = nullptr;
  without_unwinding([&] { result = function(); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

template <typename... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
  return call_python(
      [&] { return PyObject_CallFunctionObjArgs(function.ptr(), arguments.ptr()..., nullptr); });
}

}  // namespace tensorbus::python
