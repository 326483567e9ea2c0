#pragma once

#include <cstdint>

#include "client/src/value/state.h"

namespace tensorbus::detail {

enum class Fill : std::uint8_t { anything, zeros };

// A new cpu or meta storage. It asks the broker only when the arena needs more pieces.
// The connection's lock must not be held.
SharedStorage allocate(Connection& connection, StorageKind kind, std::uint64_t bytes,
                       Fill fill = Fill::anything);

}  // namespace tensorbus::detail
