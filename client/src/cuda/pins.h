#pragma once

#include <memory>
#include <span>

#include "client/src/cuda/gpu.h"
#include "client/src/memory/mapping.h"

// The parts of host segments that this process has page-locked. Locking costs about as much as a copy, so a
// pin outlasts its storage, and serves the next one that lies in just the same pages.
//
// A pin must go before any other storage there is used. The driver refuses a copy that crosses a pin's edge.
// And a pin keeps the pages that it found, so after a punch the GPU would read old bytes.
namespace tensorbus::cuda {

using Bytes = std::span<std::byte>;

// False if the storage shares its pages with others.
bool can_pin(Bytes storage);
void pin(Gpu& gpu, Bytes storage);
// For every host storage, before its first use. Removes the pins in its way, and returns whether it is
// pinned.
bool settle_pins(Bytes storage);

// These two never wait, so a connection's lock may be held.
void expire_pins(Bytes punched);
// The same mapping, which is unpinned before it is unmapped.
std::shared_ptr<const detail::Mapping> unpinned_at_last(std::shared_ptr<const detail::Mapping> mapping);

}  // namespace tensorbus::cuda
