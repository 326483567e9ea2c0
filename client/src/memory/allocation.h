#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/src/memory/backend.h"

// New storages on the bus. A null `gpu` stands for the host. Each call returns once the bytes are in place.
namespace tensorbus::detail {

enum class Fill : std::uint8_t { anything, zeros };

// It asks the broker only when this process needs more of the quota.
SharedStorage allocate(Memory& memory, cuda::Gpu* gpu, std::uint64_t bytes, Fill fill = Fill::anything)
    EXCLUDES(connection_lock);
// A private one if there is no `memory`.
SharedStorage allocate_meta(Memory* memory, std::uint64_t bytes) EXCLUDES(connection_lock);

// A storage for each source. Readonly ones lie together in a sealed segment.
std::vector<SharedStorage> copy_to_bus(Memory& memory, cuda::Gpu* gpu, std::span<const Source> sources,
                                       bool readonly, const OnCopied& on_copied) EXCLUDES(connection_lock);

// Readonly storages of the host, none of them empty, which `fill` writes where they lie.
std::vector<SharedStorage> fill_sealed(Memory& memory, std::span<const std::uint64_t> sizes,
                                       const std::function<void(const std::vector<Tensor>&)>& fill)
    EXCLUDES(connection_lock);

}  // namespace tensorbus::detail
