#pragma once

#include <memory>
#include <span>

#include "client/src/cuda/gpu.h"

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

// For pages that have been punched, or are about to be unmapped. It keeps `mapping` until they are unpinned,
// and never waits, so a connection's lock may be held.
void expire_pins(Bytes gone, std::shared_ptr<const void> mapping = nullptr);

}  // namespace tensorbus::cuda
