#include "client/src/memory/gpu_arena.h"

#include <algorithm>

namespace tensorbus::detail {
namespace {

// One live storage keeps its whole segment, so this also bounds what a small one can keep.
constexpr std::uint64_t largest_shared_segment_bytes = std::uint64_t{1} << 30;

}  // namespace

// The oldest segment that has room, so that the newest can fall empty. One that is far too large is left to
// go.
std::optional<GpuArena::Block> GpuArena::take(proto::DeviceId device, std::uint64_t bytes,
                                              std::uint64_t upcoming) {
  const std::uint64_t fitting = 4 * std::max(roomy_bytes(device, upcoming), proto::piece_bytes);
  for (auto& [id, segment] : segments_) {
    const bool is_too_large = segment.bytes > largest_shared_segment_bytes
                                  ? segment.bytes > 2 * bytes
                                  : segment.blocks == 0 && segment.bytes > fitting;
    if (segment.device != device || is_too_large) continue;
    if (const auto offset = segment.free.best_fit(padded(bytes), 1)) {
      segment.free.erase({*offset, *offset + padded(bytes)});
      ++segment.blocks;
      return Block{id, *offset, bytes};
    }
  }
  return std::nullopt;
}

void GpuArena::give_back(const Block& block) {
  Segment& segment = segments_.at(block.segment);
  segment.free.insert({block.offset, block.offset + padded(block.bytes)});
  --segment.blocks;
  segment.freed_at = now_;
}

std::uint64_t GpuArena::roomy_bytes(proto::DeviceId device, std::uint64_t upcoming) const {
  std::uint64_t in_use = 0;
  for (const auto& [id, segment] : segments_)
    in_use += segment.device == device && segment.blocks > 0 ? segment.bytes : 0;
  return std::min(std::max(upcoming, in_use / 4), largest_shared_segment_bytes);
}

GpuArena::Block GpuArena::add_segment(proto::SegmentId id, proto::DeviceId device,
                                      std::uint64_t segment_bytes, std::uint64_t bytes) {
  Segment& segment =
      segments_.emplace(id, Segment{.device = device, .bytes = segment_bytes, .blocks = 1}).first->second;
  segment.free.insert({padded(bytes), segment_bytes});
  return {id, 0, bytes};
}

std::vector<proto::SegmentId> GpuArena::take_idle(std::uint32_t ticks) {
  std::vector<proto::SegmentId> idle;
  for (const auto& [id, segment] : segments_) {
    if (segment.blocks == 0 && now_ - segment.freed_at >= ticks) idle.push_back(id);
  }
  for (const proto::SegmentId id : idle) segments_.erase(id);
  return idle;
}

bool GpuArena::has_empty_segments() const {
  return std::ranges::any_of(segments_, [](const auto& entry) { return entry.second.blocks == 0; });
}

}  // namespace tensorbus::detail
