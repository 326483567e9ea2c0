#include "client/src/cuda/arena.h"

#include <algorithm>

namespace tensorbus::cuda {

// The oldest segment that has room, so that the newest can fall empty.
std::optional<Arena::Block> Arena::take(proto::DeviceId device, std::uint64_t bytes) {
  for (auto& [id, segment] : segments_) {
    if (segment.device != device) continue;
    if (const auto offset = segment.free.best_fit(padded(bytes), 1)) {
      segment.free.erase({*offset, *offset + padded(bytes)});
      ++segment.blocks;
      return Block{id, *offset, bytes};
    }
  }
  return std::nullopt;
}

void Arena::give_back(const Block& block) {
  Segment& segment = segments_.at(block.segment);
  segment.free.insert({block.offset, block.offset + padded(block.bytes)});
  --segment.blocks;
  segment.freed_at = now_;
}

std::uint64_t Arena::roomy_bytes(proto::DeviceId device, std::uint64_t upcoming) const {
  // One live storage keeps its whole segment, so this also bounds what a small one can keep.
  constexpr std::uint64_t largest_shared_segment_bytes = std::uint64_t{1} << 30;
  std::uint64_t owned = 0;
  for (const auto& [id, segment] : segments_) owned += segment.device == device ? segment.bytes : 0;
  return std::min(std::max(upcoming, owned / 4), largest_shared_segment_bytes);
}

Arena::Block Arena::add_segment(proto::SegmentId id, proto::DeviceId device, std::uint64_t segment_bytes,
                                std::uint64_t bytes) {
  Segment& segment =
      segments_.emplace(id, Segment{.device = device, .bytes = segment_bytes, .blocks = 1}).first->second;
  segment.free.insert({padded(bytes), segment_bytes});
  return {id, 0, bytes};
}

std::vector<proto::SegmentId> Arena::take_idle(std::uint32_t ticks) {
  std::vector<proto::SegmentId> idle;
  for (const auto& [id, segment] : segments_) {
    if (segment.blocks == 0 && now_ - segment.freed_at >= ticks) idle.push_back(id);
  }
  for (const proto::SegmentId id : idle) segments_.erase(id);
  return idle;
}

bool Arena::has_empty_segments() const {
  return std::ranges::any_of(segments_, [](const auto& entry) { return entry.second.blocks == 0; });
}

}  // namespace tensorbus::cuda
