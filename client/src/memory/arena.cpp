#include "client/src/memory/arena.h"

#include <algorithm>
#include <bit>

#include "base/system_limits.h"
#include "client/src/memory/mapping.h"

namespace tensorbus::detail {
namespace {

using proto::piece_bytes;
using proto::Pieces;
using proto::round_up;

// Segments are sparse. But each receiver maps a whole one, and mlockall() fills it, so the first is small.
constexpr std::uint64_t first_segment_bytes = std::uint64_t{8} << 20;
constexpr std::uint64_t largest_spare_segment_bytes = std::uint64_t{64} << 30;

// A punch of small pages is slow. Between runs, releases go out and the broker gets its quota.
constexpr std::uint64_t longest_idle_run = 32;

std::uint64_t padded(std::uint64_t bytes) { return round_up(bytes, alignment_for(bytes)); }

Range range_of(const Arena::Block& block) { return {block.offset, block.offset + padded(block.bytes)}; }
Range range_of(Pieces pieces) { return {pieces.offset(), pieces.offset() + pieces.bytes()}; }

std::uint64_t total_of(const std::vector<Range>& ranges) {
  std::uint64_t bytes = 0;
  for (const Range range : ranges) bytes += range.size();
  return bytes;
}

std::vector<Range> whole_pages_of(const std::vector<Range>& ranges) {
  std::vector<Range> runs;
  for (const Range range : ranges) {
    const Range pages{round_up(range.begin, base::page_bytes()),
                      proto::round_down(range.end, base::page_bytes())};
    if (pages.begin < pages.end) runs.push_back(pages);
  }
  return runs;
}

}  // namespace

std::optional<Arena::Block> Arena::take(std::uint64_t bytes) {
  for (auto& [id, segment] : segments_) {
    if (const auto offset = segment.warm.best_fit(padded(bytes), alignment_for(bytes))) {
      const Block block{id, *offset, bytes};
      segment.warm.erase(range_of(block));
      ++segment.blocks;
      return block;
    }
  }
  return std::nullopt;
}

std::optional<Arena::Claim> Arena::claim(std::uint64_t bytes) {
  for (auto& [id, segment] : segments_) {
    if (auto claimed = claim_in(id, segment, bytes)) return claimed;
  }
  return std::nullopt;
}

// Starts in the warm bytes just before a vacant range, so that the end of a piece is not wasted.
std::optional<Arena::Claim> Arena::claim_in(proto::SegmentId id, Segment& segment, std::uint64_t bytes) {
  for (const Range vacant : segment.vacant.at_least(piece_bytes)) {
    const std::uint64_t earliest = vacant.begin - std::min(vacant.begin, padded(bytes) - 1);
    const std::uint64_t start = std::max(segment.warm.ending_at(vacant.begin).begin, earliest);
    const Block block{id, round_up(start, alignment_for(bytes)), bytes};
    const Range wanted = range_of(block);
    if (wanted.end > vacant.end) continue;
    const Pieces fresh = Pieces::covering(vacant.begin, wanted.end - vacant.begin);
    segment.warm.erase({wanted.begin, vacant.begin});
    segment.vacant.erase(range_of(fresh));
    ++segment.blocks;
    return Claim{block, fresh};
  }
  return std::nullopt;
}

void Arena::settle(const Claim& claim) {
  Segment& segment = segments_.at(claim.block.segment);
  segment.reserved_pieces += claim.fresh.count;
  segment.freed_at.resize(std::max<std::size_t>(segment.freed_at.size(), claim.fresh.end()));
  newest_piece_ = {claim.block.segment, claim.fresh.end() - 1};
  release(segment, {range_of(claim.block).end, range_of(claim.fresh).end});
}

void Arena::abandon(const Claim& claim) {
  Segment& segment = segments_.at(claim.block.segment);
  segment.vacant.insert(range_of(claim.fresh));
  --segment.blocks;
  if (claim.block.offset < claim.fresh.offset()) release(segment, {claim.block.offset, claim.fresh.offset()});
}

void Arena::give_back(const Block& block) {
  Segment& segment = segments_.at(block.segment);
  --segment.blocks;
  release(segment, range_of(block));
}

void Arena::release(Segment& segment, Range range) {
  segment.warm.insert(range);
  const Pieces touched = Pieces::covering(range.begin, range.size());
  for (std::uint64_t piece = touched.first; piece < touched.end(); ++piece) segment.freed_at.at(piece) = now_;
  may_have_idle_pieces_ = true;
}

std::uint64_t Arena::roomy_segment_bytes() const {
  std::uint64_t bytes = first_segment_bytes;
  for (const auto& [id, segment] : segments_) bytes = std::max(bytes, 4 * std::bit_floor(segment.bytes));
  return std::min(bytes, largest_spare_segment_bytes);
}

Arena::Claim Arena::add_segment(proto::SegmentId id, std::uint64_t segment_bytes, std::uint64_t bytes) {
  const Claim first{{id, 0, bytes}, Pieces::covering(0, bytes)};
  Segment& segment = segments_.emplace(id, Segment{.bytes = segment_bytes, .blocks = 1}).first->second;
  segment.vacant.insert({range_of(first.fresh).end, segment_bytes});
  return first;
}

std::vector<Arena::Idle> Arena::take_idle(std::uint32_t ticks) {
  std::vector<Idle> idle;
  may_have_idle_pieces_ = false;
  for (auto& [id, segment] : segments_) {
    for (std::uint64_t piece = 0; piece < segment.freed_at.size(); ++piece) {
      std::optional<std::uint32_t>& freed_at = segment.freed_at[piece];
      if (!freed_at) continue;
      if (now_ - *freed_at < ticks) {
        may_have_idle_pieces_ = true;
      } else if (take_idle_of(id, segment, piece, idle)) {
        freed_at.reset();
      }
    }
  }
  idle_out_ += idle.size();
  return idle;
}

bool Arena::take_idle_of(proto::SegmentId id, Segment& segment, std::uint64_t piece,
                         std::vector<Idle>& idle) const {
  const Range whole = range_of(Pieces{piece, 1});
  const std::vector<Range> pages = whole_pages_of(segment.warm.within(whole));
  const std::uint64_t backed = piece_bytes - total_of(segment.hollow.within(whole));
  const bool is_free = total_of(pages) == backed;
  if (!is_free && newest_piece_ == std::pair(id, piece)) return false;
  if (2 * total_of(pages) <= backed) return true;
  for (const Range run : pages) segment.warm.erase(run);

  Range* const last = !idle.empty() && idle.back().segment == id && idle.back().is_whole
                          ? idle.back().ranges.data()
                          : nullptr;
  if (is_free && last != nullptr && last->end == whole.begin &&
      last->size() < longest_idle_run * piece_bytes) {
    last->end = whole.end;
  } else {
    idle.push_back({id, is_free ? std::vector{whole} : pages, is_free});
  }
  return true;
}

void Arena::retire(const Idle& idle) {
  --idle_out_;
  Segment& segment = segments_.at(idle.segment);
  for (const Range range : idle.ranges) {
    for (const Range hollow : segment.hollow.within(range)) segment.hollow.erase(hollow);
    (idle.is_whole ? segment.vacant : segment.hollow).insert(range);
    if (idle.is_whole) segment.reserved_pieces -= range.size() / piece_bytes;
  }
}

void Arena::keep(const Idle& idle) {
  --idle_out_;
  Segment& segment = segments_.at(idle.segment);
  for (const Range range : idle.ranges) {
    segment.warm.insert(range);
    for (const Range hollow : segment.hollow.within(range)) segment.warm.erase(hollow);
  }
}

bool Arena::remove_if_unused(proto::SegmentId id) {
  const Segment& segment = segments_.at(id);
  const bool is_unused = segment.blocks == 0 &&
                         std::ranges::none_of(segment.freed_at, [](auto tick) { return tick.has_value(); });
  if (is_unused) segments_.erase(id);
  return is_unused;
}

std::vector<proto::SegmentId> Arena::remove_empty() {
  std::vector<proto::SegmentId> empty;
  for (const auto& [id, segment] : segments_) {
    if (segment.blocks == 0) empty.push_back(id);
  }
  for (const proto::SegmentId id : empty) segments_.erase(id);
  return empty;
}

bool Arena::has_reserved_pieces() const {
  return std::ranges::any_of(segments_, [](const auto& entry) { return entry.second.reserved_pieces > 0; });
}

}  // namespace tensorbus::detail
