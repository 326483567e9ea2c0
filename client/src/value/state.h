#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include <tensorbus/bus.h>

#include "proto/ids.h"
#include "proto/layout.h"

// What lies behind the public Storage and Tensor.
namespace tensorbus::cuda {
class Segment;
}

namespace tensorbus::detail {

class Connection;
struct Memo;
struct StorageState;

// A real storage's place in a MetaConverter.
struct MemoEntry {
  Memo* memo;
  StorageState* real;

  bool operator==(const MemoEntry&) const = default;
};

// The destructor takes the connection's lock, so the last reference must never go while that is held.
struct StorageState : std::enable_shared_from_this<StorageState> {
  StorageState(const proto::StorageSpec& storage_spec, std::byte* address, bool is_readonly,
               std::shared_ptr<const void> keeps_memory)
      : spec(storage_spec),
        bytes(storage_spec.bytes),
        data(address),
        readonly(is_readonly),
        memory(std::move(keeps_memory)) {}
  StorageState(const StorageState&) = delete;
  StorageState& operator=(const StorageState&) = delete;
  ~StorageState();

  // These three need the connection's lock not to be held.
  // Where the bytes are, on the host or on a GPU. It opens the GPU's segment if need be.
  std::byte* address();
  // Before a storage on the bus is first used.
  void prepare();
  // Throws owner_gone, and unavailable if it was left behind.
  void check_usable() const;

  // For a meta storage. It never shrinks.
  void grow(std::uint64_t least_bytes);
  // As its broker is to hear of it.
  [[nodiscard]] proto::StorageSpec spec_now() const;

  const proto::StorageSpec spec;  // As it first was here. Private memory has only a size.
  std::atomic<std::uint64_t> bytes;
  std::byte* const data;  // Null for a cuda storage on the bus.
  const bool readonly;
  const std::shared_ptr<const void> memory;
  std::shared_ptr<Connection> connection;  // Null for private memory. Set before the storage is shared.
  std::shared_ptr<cuda::Segment> device_segment;  // So is this.
  std::shared_ptr<std::byte> device_use;          // The segment guards it.
  // Work that is queued on a GPU may touch the bytes, so the holds must outlast that work.
  std::atomic<bool> is_used_by_device = false;
  // A cuda storage in a forked child, which has no hold on it.
  bool left_behind = false;

  // The connection's lock guards these.
  std::uint64_t holds = 0;  // As the broker counts them. 0 until it is first sent.
  std::uint64_t era = 0;    // The connection's, when that count was right.
  std::weak_ptr<const PrivatePages> exported_pages;

  // For meta/storages.cpp and meta/converter.cpp, whose locks guard the lists.
  std::vector<std::shared_ptr<StorageState>> proxies;
  std::weak_ptr<StorageState> original;  // Set before the storage is shared.
  std::vector<MemoEntry> memo_entries;
  std::atomic<bool> was_in_a_memo = false;
};

using SharedStorage = std::shared_ptr<StorageState>;

struct TensorState {
  Storage storage;
  proto::Layout layout;
  TensorFlags flags;
  std::optional<Device> stands_for{};
};

struct Access {
  static const SharedStorage& state(const Storage& storage) { return storage.state_; }
  static const proto::Layout& layout(const Tensor& tensor) { return tensor.state_->layout; }

  static Storage storage(SharedStorage state) { return Storage(std::move(state)); }
  static Bus bus(std::shared_ptr<BusState> state) { return Bus(std::move(state)); }
  // The layout must have been checked against a storage of this size.
  static Tensor tensor(SharedStorage state, proto::Layout layout, TensorFlags flags = {},
                       std::optional<Device> stands_for = std::nullopt) {
    return Tensor(std::make_shared<TensorState>(
        TensorState{storage(std::move(state)), std::move(layout), flags, stands_for}));
  }
};

}  // namespace tensorbus::detail
