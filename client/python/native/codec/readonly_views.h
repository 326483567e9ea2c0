#pragma once

#include <optional>
#include <span>
#include <vector>

#include <tensorbus/bus.h>

#include "client/python/native/codec/views.h"

namespace tensorbus::python {

// Decides how a value's views of readonly cpu storages travel, so that each arrives as its sender sees it.
//
// The views of one PageSet go together. If they have been written, or `copy` asks for a snapshot, they are
// returned, to be copied as private memory is. The others get a number in their flags, which keeps the sets
// of one storage apart at the receiver. Throws invalid_argument if `copy` forbids what is needed.
std::vector<PyTensor*> choose_views_to_copy(std::span<PyTensor* const> views, const Bus& bus,
                                            std::optional<bool> copy);

}  // namespace tensorbus::python
