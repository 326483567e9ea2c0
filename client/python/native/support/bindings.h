#pragma once

#include <nanobind/nanobind.h>

// The native half of the Python package. It adds no policy: _native.pyi declares what it defines.
namespace tensorbus::python {

namespace nb = nanobind;

void bind_errors();
void bind_tensors(nb::module_& module);
void bind_views(nb::module_& module);
void bind_meta(nb::module_& module);
void bind_torch_storages(nb::module_& module);
void bind_torch_swap(nb::module_& module);
void bind_encoding(nb::module_& module);
void bind_decoding(nb::module_& module);
void bind_lone_arrays(nb::module_& native);
void bind_records(nb::module_& module);
void bind_waits(nb::module_& module);
void bind_gpu_work(nb::module_& module);
void bind_services(nb::module_& module);
void bind_channels(nb::module_& module);
void bind_bus(nb::module_& module);

}  // namespace tensorbus::python
