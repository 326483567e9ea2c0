#include "client/src/memory/arena.h"

#include <algorithm>

#include "client/src/memory/mapping.h"

namespace tensorbus::detail {
namespace {

using proto::piece_bytes;
using proto::Pieces;
using proto::round_up;

// Segments are sparse, so these cost address space and no memory.
constexpr std::uint64_t first_segment_bytes = std::uint64_t{256} << 20;
constexpr std::uint64_t largest_spare_segment_bytes = std::uint64_t{64} << 30;

// A punch of small pages is slow. Between runs, releases go out and the broker gets its quota.
constexpr std::uint64_t longest_idle_run = 32;

std::uint64_t padded(std::uint64_t bytes) { return round_up(bytes, alignment_for(bytes)); }

Range range_of(const Arena::Block& block) { return {block.offset, block.offset + padded(block.bytes)}; }
Range range_of(Pieces pieces) { return {pieces.offset(), pieces.offset() + pieces.bytes()}; }

}  // namespace

std::optional<Arena::Block> Arena::take(std::uint64_t bytes) {
  for (auto& [id, segment] : segments_) {
    if (const auto offset = segment.warm.best_fit(padded(bytes), alignment_for(bytes))) {
      const Block block{id, *offset, bytes};
      segment.warm.erase(range_of(block));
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
    return Claim{block, fresh};
  }
  return std::nullopt;
}

void Arena::settle(const Claim& claim) {
  Segment& segment = segments_.at(claim.block.segment);
  reserved_pieces_ += claim.fresh.count;
  segment.freed_at.resize(std::max<std::size_t>(segment.freed_at.size(), claim.fresh.end()));
  segment.warm.insert({range_of(claim.block).end, range_of(claim.fresh).end});
}

void Arena::abandon(const Claim& claim) {
  Segment& segment = segments_.at(claim.block.segment);
  segment.vacant.insert(range_of(claim.fresh));
  if (claim.block.offset < claim.fresh.offset()) release(segment, {claim.block.offset, claim.fresh.offset()});
}

void Arena::give_back(const Block& block) { release(segments_.at(block.segment), range_of(block)); }

void Arena::release(Segment& segment, Range range) {
  segment.warm.insert(range);
  const Pieces touched = Pieces::covering(range.begin, range.size());
  for (std::uint64_t piece = touched.first; piece < touched.end(); ++piece) segment.freed_at.at(piece) = now_;
  may_have_idle_pieces_ = true;
}

std::uint64_t Arena::next_segment_bytes(std::uint64_t bytes) const {
  const std::uint64_t doubled =
      segments_.empty() ? first_segment_bytes : 2 * segments_.rbegin()->second.bytes;
  return std::max(round_up(bytes, piece_bytes), std::min(doubled, largest_spare_segment_bytes));
}

Arena::Claim Arena::add_segment(proto::SegmentId id, std::uint64_t segment_bytes, std::uint64_t bytes) {
  const Claim first{{id, 0, bytes}, Pieces::covering(0, bytes)};
  Segment& segment = segments_.emplace(id, Segment{segment_bytes}).first->second;
  segment.vacant.insert({range_of(first.fresh).end, segment_bytes});
  return first;
}

std::vector<Arena::IdlePieces> Arena::take_idle(std::uint32_t ticks) {
  std::vector<IdlePieces> idle;
  may_have_idle_pieces_ = false;
  for (auto& [id, segment] : segments_) {
    for (const Range warm : segment.warm.at_least(piece_bytes)) {
      for (auto piece = round_up(warm.begin, piece_bytes) / piece_bytes; piece < warm.end / piece_bytes;
           ++piece) {
        if (now_ - segment.freed_at[piece] < ticks) {
          may_have_idle_pieces_ = true;
          continue;
        }
        segment.warm.erase(range_of(Pieces{piece, 1}));
        if (idle.empty() || idle.back().segment != id || idle.back().pieces.end() != piece ||
            idle.back().pieces.count == longest_idle_run) {
          idle.push_back({id, {piece, 0}});
        }
        ++idle.back().pieces.count;
      }
    }
  }
  return idle;
}

void Arena::retire(const IdlePieces& idle) {
  segments_.at(idle.segment).vacant.insert(range_of(idle.pieces));
  reserved_pieces_ -= idle.pieces.count;
}

}  // namespace tensorbus::detail
