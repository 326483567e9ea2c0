#include <tensorbus/value.h>

#include "client/python/native/support/bindings.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's own signature.
NB_MODULE(_native, module) {
  namespace python = tensorbus::python;
  // A program may exit with live tensors.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = TENSORBUS_VERSION;
  module.attr("MAX_DEPTH") = tensorbus::max_value_depth;
  python::bind_errors();
  python::bind_tensors(module);
  python::bind_views(module);
  python::bind_meta(module);
  python::bind_torch_storages(module);
  python::bind_torch_swap(module);
  python::bind_encoding(module);
  python::bind_decoding(module);
  python::bind_lone_arrays(module);
  python::bind_records(module);
  python::bind_channels(module);
  python::bind_services(module);
  python::bind_bus(module);
  python::bind_waits(module);
  python::bind_gpu_work(module);
}
