#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <vector>

#include <tensorbus/value.h>

#include "client/src/state.h"

namespace tensorbus::detail {

// What a value has of one storage.
struct StorageUse {
  StorageState* storage;
  // The bytes that its views cover. The start is a whole number of elements for every one of them.
  proto::Extent extent{};
  std::uint64_t widest_item = 1;
};

// The storages of a value, each once, in the order in which they appear.
struct Survey {
  std::vector<StorageUse> uses;
  std::unordered_map<const StorageState*, std::uint32_t> index_of;
};

// Throws invalid_argument, with the path to the fault, for a value past a limit or with text that is not
// UTF-8. `check` sees each storage once, and may throw such an error too.
Survey survey(const Value& value, const std::function<void(const StorageState&)>& check);

}  // namespace tensorbus::detail
