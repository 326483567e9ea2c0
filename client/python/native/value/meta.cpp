#include <tensorbus/meta.h>

#include "client/python/native/value/tensors.h"

namespace tensorbus::python {
namespace {

// Never destroyed, because a storage may die at any point of the exit.
MetaConverter& converter() {
  static auto* const only = new MetaConverter;
  return *only;
}

}  // namespace

void bind_meta(nb::module_& module) {
  module.def("standing_for",
             [](const PyTensor& self, Device device) { return PyTensor{self.tensor.standing_for(device)}; });
  module.def("stands_for_a_device",
             [](const PyTensor& self) { return self.tensor.stands_for().has_value(); });
  module.def("new_token", [] { return wrap(static_cast<void*>(nullptr), {0}, DType::uint8).storage(); });
  module.def("twin_of", [](const Storage& storage) { return converter().convert(storage); });
  module.def("twin_count", [] { return converter().size(); });
}

}  // namespace tensorbus::python
