#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace tensorbus::detail {
struct StorageState;
class TwinTable;
}  // namespace tensorbus::detail

namespace tensorbus::meta {

using SharedStorage = std::shared_ptr<detail::StorageState>;

// What a meta storage needs once it has grown or has a proxy, and any storage once it has or is a twin.
// Thread-safe.
//
// A meta storage that is private, or another broker's, travels as a *proxy*: a meta storage of the broker at
// hand, which it keeps for as long as it lives.
struct StoragePart {
  // A real storage's place in a table of twins.
  struct TwinEntry {
    detail::TwinTable* table;
    StoragePart* real;

    bool operator==(const TwinEntry&) const = default;
  };

  StoragePart() = default;
  StoragePart(const StoragePart&) = delete;
  StoragePart& operator=(const StoragePart&) = delete;
  ~StoragePart();

  // `home` tells the proxy's broker from others. The first two are null if there is no such proxy.
  [[nodiscard]] SharedStorage proxy_at(const void* home) const;
  [[nodiscard]] const detail::StorageState* first_proxy() const;
  // Returns the candidate, unless another thread has been first.
  SharedStorage add_proxy(const void* home, const SharedStorage& candidate);

  std::atomic<std::uint64_t> grown_bytes = 0;
  std::weak_ptr<detail::StorageState>
      original;  // Of a private storage's proxy. It is set before that is shared.
  // The mutex of ForkStage::meta_proxies guards the first list, and that of meta_twins the second.
  std::vector<std::pair<const void*, SharedStorage>> proxies;
  std::vector<TwinEntry> twin_entries;
};

}  // namespace tensorbus::meta
