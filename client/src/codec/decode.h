#pragma once

#include <span>
#include <string_view>

#include <tensorbus/value.h>

#include "client/src/value/storage_state.h"

namespace tensorbus::detail {

// The value that a bundle's nodes describe. `specs` is its table, and `storages` has the object of each.
// Throws unavailable.
Value decode(std::string_view nodes, std::span<const proto::StorageSpec> specs,
             std::span<const SharedStorage> storages);

}  // namespace tensorbus::detail
