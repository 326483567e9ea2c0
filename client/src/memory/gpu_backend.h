#pragma once

#include <utility>
#include <vector>

#include "client/src/memory/backend.h"

namespace tensorbus::detail {

// For owned storages on one GPU.
class GpuBackend final : public Backend {
 public:
  // `upcoming` is the room for all the storages that will be asked for.
  GpuBackend(Memory& memory, cuda::Gpu& gpu, std::uint64_t upcoming)
      : memory_(memory), gpu_(gpu), upcoming_(upcoming) {}

  // Throws out_of_memory for more than the GPU has.
  [[nodiscard]] proto::StorageSpec describe(std::uint64_t bytes) const override;
  [[nodiscard]] std::uint64_t alignment(std::uint64_t /*bytes*/) const override {
    return GpuArena::padded(1);
  }

  std::optional<Arena::Block> take(std::uint64_t bytes) override REQUIRES(connection_lock);
  void collect_freed(bool is_last_try) override REQUIRES(connection_lock);
  Placement grow(std::uint64_t bytes) override REQUIRES(connection_lock);
  bool give_up_spare_room() override { return std::exchange(wants_spare_room_, false); }

  void clear(StorageState& storage, std::uint64_t bytes) override;
  void copy(const SharedStorage& storage, const Source& source, const OnCopied& on_copied) override;
  void finish(const OnCopied& on_copied) override;

  void stage(NewSegment& segment, std::uint64_t bytes) override REQUIRES(connection_lock);
  SegmentMemory fill_and_seal(const NewSegment& segment, std::span<const proto::StorageSpec> specs,
                              std::span<const Source> sources, const OnCopied& on_copied) override;

 private:
  struct Backing {
    cuda::Mapped mapped;
    std::uint64_t bytes = 0;
  };

  Backing back(NewSegment& segment, std::uint64_t least_bytes, std::uint64_t roomy_bytes)
      REQUIRES(connection_lock);
  cuda::NewAllocation create_once_there_is_room(std::uint64_t bytes) REQUIRES(connection_lock);
  void queue_copy(std::byte* target, const Source& source, const OnCopied& on_copied);

  Memory& memory_;
  cuda::Gpu& gpu_;
  std::uint64_t upcoming_;
  bool wants_spare_room_ = true;
  std::vector<std::pair<SharedStorage, Source>> copies_;
  Backing staged_;
};

}  // namespace tensorbus::detail
