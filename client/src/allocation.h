#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "client/src/state.h"

// New cpu and meta storages. None of these may be called with the connection's lock held.
namespace tensorbus::detail {

enum class Fill : std::uint8_t { anything, zeros };

// Asks the broker only when the arena needs more pieces.
SharedStorage allocate(Connection& connection, StorageKind kind, std::uint64_t bytes,
                       Fill fill = Fill::anything);

// Copies each source, none of them empty, into a storage of one new segment, and seals that against writing.
// `on_copied` hears of each run of bytes.
std::vector<SharedStorage> copy_sealed(Connection& connection,
                                       std::span<const std::span<const std::byte>> sources,
                                       const std::function<void(std::uint64_t)>& on_copied);

}  // namespace tensorbus::detail
