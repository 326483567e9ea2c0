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
// A byte is in use, or warm (free, in a piece that is reserved and backed), or vacant (in neither).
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

  struct IdlePieces {
    proto::SegmentId segment;
    proto::Pieces pieces;
  };

  // From warm bytes alone.
  std::optional<Block> take(std::uint64_t bytes);
  // Nothing if no segment has the room.
  std::optional<Claim> claim(std::uint64_t bytes);
  void settle(const Claim& claim);
  void abandon(const Claim& claim);
  void give_back(const Block& block);
  [[nodiscard]] bool has(proto::SegmentId segment) const { return segments_.contains(segment); }

  // The size for a new segment that must hold a block of `bytes`. Sizes double, so segments stay few.
  [[nodiscard]] std::uint64_t next_segment_bytes(std::uint64_t bytes) const;
  // Adds a segment, and claims its first `bytes`.
  Claim add_segment(proto::SegmentId id, std::uint64_t segment_bytes, std::uint64_t bytes);

  void tick() { ++now_; }
  // Takes out the pieces that have been wholly warm for this many ticks. The caller punches and retires them.
  std::vector<IdlePieces> take_idle(std::uint32_t ticks);
  void retire(const IdlePieces& idle);

  [[nodiscard]] bool may_have_idle_pieces() const { return may_have_idle_pieces_; }
  [[nodiscard]] bool has_reserved_pieces() const { return reserved_pieces_ > 0; }

 private:
  struct Segment {
    std::uint64_t bytes = 0;
    FreeRanges warm{};
    FreeRanges vacant{};
    std::vector<std::uint32_t> freed_at{};  // For each piece, the tick of its last free.
  };

  static std::optional<Claim> claim_in(proto::SegmentId id, Segment& segment, std::uint64_t bytes);
  void release(Segment& segment, Range range);

  std::map<proto::SegmentId, Segment> segments_;
  std::uint32_t now_ = 0;
  std::uint64_t reserved_pieces_ = 0;
  bool may_have_idle_pieces_ = false;
};

}  // namespace tensorbus::detail
