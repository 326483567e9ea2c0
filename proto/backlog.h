#pragma once

#include <algorithm>
#include <map>
#include <span>

#include "base/text.h"
#include "proto/ids.h"

namespace tensorbus::proto {

// The memory of the answers that a caller has yet to take. A storage that several of them view counts once.
class Backlog {
 public:
  struct Part {
    std::span<const StorageSpec> storages;
    std::uint64_t encoded_bytes;
  };

  void add(Part part) {
    own_bytes_ += own_bytes_of(part);
    for (const StorageSpec& storage : part.storages) {
      if (views_[storage.id]++ == 0) storage_bytes_ += storage.real_bytes();
    }
  }

  void remove(Part part) {
    own_bytes_ -= own_bytes_of(part);
    for (const StorageSpec& storage : part.storages) {
      if (--views_.at(storage.id) > 0) continue;
      views_.erase(storage.id);
      storage_bytes_ -= storage.real_bytes();
    }
  }

  // Only a backlog that has reached the bound refuses a part, so one part can be of any size.
  [[nodiscard]] bool refuses(Part part, std::uint64_t bound) const {
    const auto is_new = [this](const StorageSpec& storage) { return !views_.contains(storage.id); };
    return own_bytes_ >= bound ||
           (own_bytes_ + storage_bytes_ >= bound && std::ranges::any_of(part.storages, is_new));
  }

 private:
  static std::uint64_t own_bytes_of(Part part) { return 1024 + part.encoded_bytes; }

  std::map<StorageId, std::uint64_t> views_;
  std::uint64_t storage_bytes_ = 0;
  std::uint64_t own_bytes_ = 0;
};

// Why a stream fails whose part has been refused.
inline std::string describe_overrun(std::uint64_t bound) {
  return "the stream was cut off, because its caller had left " + base::describe_bytes(bound) +
         " of answers untaken";
}

}  // namespace tensorbus::proto
