#include "client/src/memory/arena.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "client/src/memory/mapping.h"

namespace tensorbus::detail {
namespace {

using proto::piece_bytes;
using Piece = std::pair<proto::SegmentId, std::uint64_t>;

// Uses an arena as the connection does, and keeps its own account of what is where.
struct Books {
  Arena::Block allocate(std::uint64_t bytes) {
    if (const auto block = arena.take(bytes)) return *block;
    auto claim = arena.claim(bytes);
    if (!claim)
      claim =
          arena.add_segment(++segments, std::max(arena.roomy_segment_bytes(), std::bit_ceil(bytes)), bytes);
    for (auto piece = claim->fresh.first; piece < claim->fresh.end(); ++piece) {
      sound &= reserved.emplace(claim->block.segment, piece).second;
    }
    arena.settle(*claim);
    return claim->block;
  }

  void trim(std::uint32_t ticks) {
    for (const Arena::Idle& idle : arena.take_idle(ticks)) {
      for (const Range range : idle.ranges) {
        FreeRanges& holes = punched[idle.segment];
        if (!idle.is_whole) {
          holes.insert(range);
          continue;
        }
        for (const Range hole : holes.within(range)) holes.erase(hole);
        for (auto piece = range.begin / piece_bytes; piece < range.end / piece_bytes; ++piece)
          sound &= reserved.erase({idle.segment, piece}) == 1;
      }
      arena.retire(idle);
    }
  }

  [[nodiscard]] bool is_well_placed(const std::vector<Arena::Block>& blocks) {
    std::map<Piece, std::uint64_t> ends;
    for (const Arena::Block& block : blocks) {
      const auto pieces = proto::Pieces::covering(block.offset, block.bytes);
      for (auto piece = pieces.first; piece < pieces.end(); ++piece) {
        if (!reserved.contains({block.segment, piece})) return false;
      }
      if (!punched[block.segment].within({block.offset, block.offset + block.bytes}).empty()) return false;
      if (block.offset % alignment_for(block.bytes) != 0) return false;
      if (!ends.emplace(Piece{block.segment, block.offset}, block.offset + block.bytes).second) return false;
    }
    return sound && std::ranges::adjacent_find(ends, [](const auto& low, const auto& high) {
                      return low.first.first == high.first.first && low.second > high.first.second;
                    }) == ends.end();
  }

  Arena arena;
  proto::SegmentId segments = 0;
  std::set<Piece> reserved;
  std::map<proto::SegmentId, FreeRanges> punched;  // Out of pieces that are still reserved.
  bool sound = true;
};

std::uint64_t any_size() {
  const int bits = *rc::gen::resize(100, rc::gen::inRange(0, 28));
  return 1 + *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(0, std::uint64_t{1} << bits));
}

RC_GTEST_PROP(Arena, BlocksNeverOverlapAndEverythingComesBack, (const std::vector<std::uint8_t>& history)) {
  Books books;
  std::vector<Arena::Block> live;
  for (const std::size_t step : history) {
    if (step % 8 == 7) {
      books.trim(0);
    } else if (step % 8 == 6) {
      if (const auto refused = books.arena.claim(any_size())) books.arena.abandon(*refused);
    } else if (step % 8 >= 4 && !live.empty()) {
      std::swap(live[step / 8 % live.size()], live.back());
      books.arena.give_back(live.back());
      live.pop_back();
    } else {
      live.push_back(books.allocate(any_size()));
    }
    RC_ASSERT(books.is_well_placed(live));
  }
  for (const Arena::Block& block : live) books.arena.give_back(block);
  books.trim(0);
  RC_ASSERT(books.sound && books.reserved.empty() && !books.arena.has_reserved_pieces());
}

TEST(Arena, WastesNoPartOfAPieceOnSizesThatDoNotDivideIt) {
  Books books;
  books.arena.give_back(books.allocate(32 * piece_bytes));
  books.trim(0);
  for (int count = 0; count < 40; ++count) books.allocate(piece_bytes * 5 / 8);
  EXPECT_EQ(books.reserved.size(), 25);
}

TEST(Arena, TrimsOnlyPiecesThatHaveBeenIdleLongEnough) {
  Books books;
  const Arena::Block early = books.allocate(piece_bytes);
  const Arena::Block late = books.allocate(piece_bytes);
  books.arena.give_back(early);
  books.arena.tick();
  books.arena.give_back(late);
  books.trim(1);
  EXPECT_EQ(books.reserved, (std::set<Piece>{{1, 1}}));
  EXPECT_TRUE(books.arena.may_have_idle_pieces());
}

TEST(Arena, GivesBackTheFreePagesOfAPieceThatIsLessThanHalfInUseUnlessItIsTheNewest) {
  Books books;
  std::vector<Arena::Block> quarters;
  while (quarters.size() < 12) quarters.push_back(books.allocate(piece_bytes / 4));
  for (const unsigned index : {0U, 1U, 2U, 4U, 5U, 8U, 9U, 10U}) books.arena.give_back(quarters.at(index));
  books.trim(0);
  const std::vector<Range> holes = books.punched[1].within({0, 3 * piece_bytes});
  ASSERT_EQ(holes.size(), 1);
  EXPECT_EQ(std::pair(holes[0].begin, holes[0].end), std::pair(0UL, 3 * piece_bytes / 4));
}

TEST(Arena, SegmentsStayFew) {
  Books books;
  for (int count = 0; count < 1000; ++count) books.allocate(std::uint64_t{100} << 20);
  EXPECT_LE(books.segments, 10);
}

}  // namespace
}  // namespace tensorbus::detail
