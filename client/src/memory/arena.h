#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "client/src/memory/free_ranges.h"
#include "proto/ids.h"
#include "proto/limits.h"

namespace tensorbus::detail {

// Decides where storages go in the segments that this process owns. It is arithmetic in private memory, and
// makes no system call.
//
// A byte is in use, or warm (free, reserved and backed), or vacant (in a piece that is not reserved). Or it
// is hollow: punched out of a piece that still has storages, and of no use until that whole piece is free.
class Arena {
 public:
  struct Block {
    proto::SegmentId segment = proto::no_segment;
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
  };

  // A block that ends in vacant pieces. The caller reserves those, and then settles or abandons the claim.
  struct Claim {
    Block block;
    proto::Pieces fresh;
  };

  // Memory to give back. The caller punches it, and then retires it, or else keeps it.
  struct Idle {
    proto::SegmentId segment;
    // One run of whole pieces, or the free pages of one piece that is less than half in use.
    std::vector<Range> ranges;
    bool is_whole;
  };

  // From warm bytes alone.
  std::optional<Block> take(std::uint64_t bytes);
  // Nothing if no segment has the room.
  std::optional<Claim> claim(std::uint64_t bytes);
  void settle(const Claim& claim);
  void abandon(const Claim& claim);
  void give_back(const Block& block);
  [[nodiscard]] bool has(proto::SegmentId segment) const { return segments_.contains(segment); }

  // A size for a new segment that keeps segments few. It is a power of two, and may be too small for a block.
  [[nodiscard]] std::uint64_t roomy_segment_bytes() const;
  // Adds a segment, and claims its first `bytes`.
  Claim add_segment(proto::SegmentId id, std::uint64_t segment_bytes, std::uint64_t bytes);

  void tick() { ++now_; }
  // Takes out what has been free for this many ticks. It leaves the newest piece whole while that is in use,
  // so that a slow producer fills one piece before it takes the next.
  std::vector<Idle> take_idle(std::uint32_t ticks);
  void retire(const Idle& idle);
  void keep(const Idle& idle);
  // Takes the segment out, if it has no block and nothing that has been freed lately. None of its memory may
  // be out as Idle.
  bool remove_if_unused(proto::SegmentId id);
  // Takes out every segment that has no block. No memory may be out as Idle.
  std::vector<proto::SegmentId> remove_empty();
  [[nodiscard]] bool has_idle_out() const { return idle_out_ > 0; }

  [[nodiscard]] bool may_have_idle_pieces() const { return may_have_idle_pieces_; }
  [[nodiscard]] bool has_reserved_pieces() const;

 private:
  struct Segment {
    std::uint64_t bytes = 0;
    FreeRanges warm{};
    FreeRanges vacant{};
    FreeRanges hollow{};
    std::uint64_t blocks = 0;  // In use, or claimed.
    std::uint64_t reserved_pieces = 0;
    // For each piece, the tick of its last free, until take_idle() has dealt with that.
    std::vector<std::optional<std::uint32_t>> freed_at{};
  };

  static std::optional<Claim> claim_in(proto::SegmentId id, Segment& segment, std::uint64_t bytes);
  void release(Segment& segment, Range range);
  // False if the piece is to be looked at again once it is no longer the newest.
  bool take_idle_of(proto::SegmentId id, Segment& segment, std::uint64_t piece,
                    std::vector<Idle>& idle) const;

  std::map<proto::SegmentId, Segment> segments_;
  std::pair<proto::SegmentId, std::uint64_t> newest_piece_;
  std::uint32_t now_ = 0;
  std::size_t idle_out_ = 0;
  bool may_have_idle_pieces_ = false;
};

}  // namespace tensorbus::detail
