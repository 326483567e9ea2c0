#pragma once

#include "client/src/memory/backend.h"

namespace tensorbus::detail {

class HostBackend final : public Backend {
 public:
  explicit HostBackend(Memory& memory) : memory_(memory) {}

  [[nodiscard]] proto::StorageSpec describe(std::uint64_t bytes) const override {
    return {{}, StorageKind::cpu, bytes};
  }
  [[nodiscard]] std::uint64_t alignment(std::uint64_t bytes) const override { return alignment_for(bytes); }

  std::optional<Arena::Block> take(std::uint64_t bytes) override REQUIRES(connection_lock) {
    return memory_.arena.take(bytes);
  }
  void collect_freed(bool is_last_try) override REQUIRES(connection_lock);
  Placement grow(std::uint64_t bytes) override REQUIRES(connection_lock);
  bool give_up_spare_room() override { return false; }

  void clear(StorageState& storage, std::uint64_t bytes) override;
  void copy(const SharedStorage& storage, const Source& source, const OnCopied& on_copied) override;
  void finish(const OnCopied& /*on_copied*/) override {}

  void stage(NewSegment& segment, std::uint64_t bytes) override REQUIRES(connection_lock);
  SegmentMemory fill_and_seal(const NewSegment& segment, std::span<const proto::StorageSpec> specs,
                              std::span<const Source> sources, const OnCopied& on_copied) override;

  // For a caller that fills the segment itself, in place of fill_and_seal(). Whatever it keeps of the staged
  // mapping is cut off from the file by unstage(), which seal() includes.
  [[nodiscard]] const std::shared_ptr<Mapping>& staged() const { return staged_; }
  void unstage();
  SharedMapping seal(const NewSegment& segment);

 private:
  Arena::Claim claim_and_reserve(std::uint64_t bytes) REQUIRES(connection_lock);

  Memory& memory_;
  std::shared_ptr<Mapping> staged_;
};

}  // namespace tensorbus::detail
