#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/src/cuda/gpu.h"
#include "client/src/memory/allocation.h"

// New owned storages on a GPU. None of these may be called with the connection's lock held.
// Each returns once the bytes are in place.
namespace tensorbus::cuda {

detail::SharedStorage allocate(detail::Connection& connection, Gpu& gpu, std::uint64_t bytes,
                               detail::Fill fill = detail::Fill::anything);

struct Source {
  std::span<const std::byte> bytes;  // Not empty.
  bool is_on_host = false;
};

// Copies each source into a storage. Readonly ones get a segment of their own. `on_copied` hears of each.
std::vector<detail::SharedStorage> copy(detail::Connection& connection, Gpu& gpu,
                                        std::span<const Source> sources, bool readonly,
                                        const std::function<void(std::uint64_t)>& on_copied);

}  // namespace tensorbus::cuda
