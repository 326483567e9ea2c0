#pragma once

#include "daemon/core/names.h"

namespace tensorbus::core {

// Evicts the least recently used of the evictable names that nothing else holds, until so many bytes of the
// device's quota are free. If all of them would not be enough, it evicts none.
void evict_to_free(Names& names, DeviceId device, std::uint64_t bytes, Outbox& outbox);

}  // namespace tensorbus::core
