#include "client/python/native/waits.h"

#include <nanobind/stl/vector.h>
#include <tensorbus/bus.h>

namespace tensorbus::python {
namespace {

// The exception of a handler stays set, and the call's own error then gives way to it.
bool run_signal_handlers() {
  if (Py_IsInitialized() == 0) return false;
  const WithGil held;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

// None if every call is worth another try.
nb::object take_woken(Poller& self) {
  const Poller::Woken woken = [&] {
    const WithoutGil released;
    return self.take();
  }();
  return woken.has_all ? nb::none() : nb::cast(woken.tokens);
}

}  // namespace

void bind_waits(nb::module_& module) {
  set_interrupt_check(run_signal_handlers);
  nb::class_<Poller>(module, "Poller")
      .def(nb::init<const Bus&>())
      .def("serves", &Poller::serves)
      .def("fileno", &Poller::native_handle)
      .def("has_output", &Poller::has_output)
      .def("take", take_woken);
  nb::class_<Pending>(module, "Pending")
      .def(nb::init<Poller&, std::uint64_t, bool>())
      .def("is_parked", &Pending::is_parked)
      .def("end_wait", &Pending::end_wait)
      .def("cancel", &Pending::cancel)
      .def("ping", &Pending::ping, ReleasesGil());
}

}  // namespace tensorbus::python
