#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <vector>

#include <tensorbus/value.h>

#include "client/src/value/storage_state.h"

namespace tensorbus::detail {

// What a value has of one storage.
struct StorageUse {
  StorageState* storage;
  // The bytes that its views cover. The start is a whole number of elements for every one of them.
  proto::Extent extent{};
  std::uint64_t widest_item = 1;
  const void* first_tensor = nullptr;
};

// The storages of a value, each once, in the order in which they appear.
struct Survey {
  std::vector<StorageUse> uses;
  // Empty while the uses are few.
  std::unordered_map<const StorageState*, std::uint32_t> indexes;
  // By identity, for the tensors that appear more than once.
  std::unordered_map<const void*, std::uint32_t> labels;

  // uses.size() if there is no such use.
  [[nodiscard]] std::uint32_t index_of(const StorageState* storage) const;
};

// Throws invalid_argument, with the path to the fault, for a value past a limit or with text that is not
// UTF-8. `check` sees each storage once, and may throw such an error too.
Survey survey(const Value& value, const std::function<void(const StorageState&)>& check);

}  // namespace tensorbus::detail
