#pragma once

#include <span>

#include "client/src/value/state.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// The value that a bundle describes, over these storages.
Value unpack(const wire::Bundle& bundle, std::span<const proto::StorageSpec> specs,
             std::span<const SharedStorage> storages);

}  // namespace tensorbus::detail
