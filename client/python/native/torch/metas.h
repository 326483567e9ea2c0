#pragma once

#include "client/python/native/value/tensors.h"

// Pairs torch's meta storages with the bus's, one to one. A pair lasts as long as torch's storage, and keeps
// the bus's. These have no address to be found by, and a twin has no id until it is sent. The GIL guards it
// all.
namespace tensorbus::python {

[[nodiscard]] bool has_torch_meta(const Storage& storage);
// Makes `candidate` torch's side of the pair, unless another was first. Returns the one.
nb::object pair_meta(const Storage& storage, nb::object candidate);

}  // namespace tensorbus::python
