#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "client/src/value/state.h"

// Readonly cpu storages. Each call fills one new segment, and seals it against writing. No storage may be
// empty, and the connection's lock must not be held.
namespace tensorbus::detail {

// `on_copied` hears of each run of bytes.
std::vector<SharedStorage> copy_sealed(Connection& connection,
                                       std::span<const std::span<const std::byte>> sources,
                                       const std::function<void(std::uint64_t)>& on_copied);

// Runs `fill` once, whatever becomes of the broker meanwhile.
std::vector<SharedStorage> fill_sealed(Connection& connection, std::span<const std::uint64_t> sizes,
                                       const std::function<void(const std::vector<Tensor>&)>& fill);

}  // namespace tensorbus::detail
