#pragma once

#include <tensorbus/bus.h>

#include "client/python/native/support/bindings.h"

namespace tensorbus::python {

// The calls for names, and for the files that they are saved in.
void bind_names(nb::module_& module, nb::class_<Bus>& bus);

}  // namespace tensorbus::python
