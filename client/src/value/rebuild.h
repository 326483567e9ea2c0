#pragma once

#include <functional>
#include <optional>

#include <tensorbus/value.h>

namespace tensorbus::detail {

// Is given a storage, and the device that this view of it stands for.
using StorageVisitor = std::function<void(const Storage&, std::optional<Device>)>;
using StorageMap = std::function<Storage(const Storage&)>;

// Once for each tensor and bare storage.
void visit_storages(const Value& value, const StorageVisitor& visitor);

// The same structure over other storages. A view that moves keeps its layout and flags, and stands for no
// device, unless it moves to meta and is to `keep_device`. A tensor that is in the value twice stays one
// tensor.
Value with_storages(const Value& value, const StorageMap& replacement, bool keep_device = false);

}  // namespace tensorbus::detail
