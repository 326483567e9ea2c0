#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "client/src/memory/arena.h"

namespace tensorbus::detail {

// Decides where storages go in the GPU segments that this process owns. It is arithmetic, and calls no
// driver. Unlike the host's, these segments are backed as a whole, and are given up as a whole.
class GpuArena {
 public:
  using Block = Arena::Block;

  // The room that a storage takes. Every storage starts where torch's allocator could have put it.
  static constexpr std::uint64_t padded(std::uint64_t bytes) { return proto::round_up(bytes, 512); }

  // `upcoming` is the room for this storage and those that will be asked for next.
  std::optional<Block> take(proto::DeviceId device, std::uint64_t bytes, std::uint64_t upcoming);
  void give_back(const Block& block);
  [[nodiscard]] bool has(proto::SegmentId segment) const { return segments_.contains(segment); }

  // A size for a new segment that keeps segments few, and wastes little, when `upcoming` bytes are about to
  // be taken.
  [[nodiscard]] std::uint64_t roomy_bytes(proto::DeviceId device, std::uint64_t upcoming) const;
  // Adds a segment, and takes its first `bytes`.
  Block add_segment(proto::SegmentId id, proto::DeviceId device, std::uint64_t segment_bytes,
                    std::uint64_t bytes);

  void tick() { ++now_; }
  // Takes out the segments that have been empty for this many ticks.
  std::vector<proto::SegmentId> take_idle(std::uint32_t ticks);
  [[nodiscard]] bool has_empty_segments() const;

 private:
  struct Segment {
    proto::DeviceId device;
    std::uint64_t bytes = 0;
    FreeRanges free{};
    std::uint64_t blocks = 0;
    std::uint32_t freed_at = 0;
  };

  std::map<proto::SegmentId, Segment> segments_;
  std::uint32_t now_ = 0;
};

}  // namespace tensorbus::detail
