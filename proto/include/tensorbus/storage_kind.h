#pragma once

#include <cstdint>

namespace tensorbus {

/// Where a storage's bytes are. The numbers are part of the wire protocol.
enum class StorageKind : std::uint8_t {
  cpu = 0,
  meta = 1,  ///< Nowhere: it has a size and an identity, and costs no memory.
  cuda = 2,
};

}  // namespace tensorbus
