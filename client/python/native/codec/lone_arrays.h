#pragma once

#include <optional>

#include <tensorbus/tensor.h>

#include "client/python/native/support/bindings.h"

// A plain NumPy array is the commonest message, and the walk over a value would take longer than its passage.
// These give just what that walk would, or nothing.
namespace tensorbus::python {

// For a numpy.ndarray. The result views its memory, and does not keep it alive.
std::optional<Tensor> tensor_of_lone_array(nb::handle array);
// None unless the tensor was sent from NumPy.
nb::object lone_array_of(const Tensor& tensor);

}  // namespace tensorbus::python
