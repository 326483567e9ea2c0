#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>

#include <tensorbus/tensor.h>

#include "client/src/cuda/storage_part.h"
#include "client/src/meta/storage_part.h"
#include "proto/ids.h"
#include "proto/layout.h"

// What lies behind the public Storage and Tensor.
namespace tensorbus::detail {

// The connection at which a storage has its id, as far as the storage knows it.
class StorageHome : public std::enable_shared_from_this<StorageHome> {
 public:
  virtual ~StorageHome() = default;

  // The owner of this much memory may be about to take fresh pages, which cost far more than a wake-up.
  static constexpr std::uint64_t urgent_bytes = 1 << 20;

  // One object of that id has gone. Others may be waiting for `shared_bytes` of memory. Any thread may call
  // it, whatever locks that has.
  virtual void note_dropped(proto::StorageId id, std::uint64_t shared_bytes) noexcept = 0;
};

// A part that most storages never need, and that is made at its first use. Thread-safe.
template <typename Part>
class LazyPart {
 public:
  LazyPart() = default;
  LazyPart(const LazyPart&) = delete;
  LazyPart& operator=(const LazyPart&) = delete;
  ~LazyPart() { delete find(); }

  // Null until it has been made.
  [[nodiscard]] Part* find() const { return part_; }

  Part& get() {
    if (Part* part = find()) return *part;
    auto fresh = std::make_unique<Part>();
    Part* of_another_thread = nullptr;
    return part_.compare_exchange_strong(of_another_thread, fresh.get()) ? *fresh.release()
                                                                         : *of_another_thread;
  }

 private:
  std::atomic<Part*> part_ = nullptr;
};

// Thread-safe.
struct StorageState : std::enable_shared_from_this<StorageState> {
  StorageState(const proto::StorageSpec& its_spec, std::byte* address, bool is_readonly,
               std::shared_ptr<const void> keeps_memory, std::shared_ptr<StorageHome> its_home = nullptr)
      : spec(its_spec),
        data(address),
        readonly(is_readonly),
        memory(std::move(keeps_memory)),
        home(std::move(its_home)) {}
  ~StorageState();

  // Where the bytes are, on the host or on a GPU. It opens the GPU's segment if need be.
  std::byte* address();
  // Before a storage on the bus is first used. As address(), it may wait for the CUDA driver.
  void prepare();
  // Throws owner_gone, and unavailable for a cuda storage that a forked child has inherited.
  void check_usable() const;
  // Null unless it lies on a GPU, and on a bus.
  [[nodiscard]] cuda::Segment* gpu_segment() const;
  [[nodiscard]] bool is_used_by_device() const;

  [[nodiscard]] std::uint64_t size_bytes() const;
  // Only a meta storage can grow, and none shrinks.
  void grow(std::uint64_t least_bytes);
  [[nodiscard]] proto::StorageSpec spec_now() const;
  // The storage whose id and broker this one has: itself, or for a private meta storage its first proxy. Null
  // if there is none.
  [[nodiscard]] const StorageState* as_first_sent() const;
  // The private meta storage that this is a proxy of, if that lives. Otherwise this one.
  std::shared_ptr<StorageState> original();

  const proto::StorageSpec spec;  // As it first was in this process. Private memory has no id and no segment.
  std::byte* const data;          // Null for a cuda storage on the bus.
  const bool readonly;
  std::atomic<bool> was_shared = false;  // It has been sent or received.
  std::atomic<bool> was_passed_on = false;
  const std::shared_ptr<const void> memory;
  const std::shared_ptr<StorageHome> home;  // Null for private memory.
  LazyPart<cuda::StoragePart> cuda_part;
  LazyPart<meta::StoragePart> meta_part;
};

using SharedStorage = std::shared_ptr<StorageState>;

// Storages that are on no bus.
SharedStorage private_meta(std::uint64_t bytes);
SharedStorage allocate_private(std::uint64_t bytes);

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
  // The layout must have been checked against a storage of this size.
  static Tensor tensor(SharedStorage state, proto::Layout layout, TensorFlags flags = {},
                       std::optional<Device> stands_for = std::nullopt) {
    return Tensor(std::make_shared<TensorState>(
        TensorState{storage(std::move(state)), std::move(layout), flags, stands_for}));
  }
};

}  // namespace tensorbus::detail
