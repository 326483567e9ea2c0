#pragma once

#include "client/src/link/link.h"
#include "client/src/memory/arena.h"
#include "client/src/memory/segment_table.h"

namespace tensorbus::detail {

// Unmaps the segments of other processes in which this one has no storage.
//
// A value in such a segment may be on its way, with no descriptor. So a mapping goes only once the broker has
// answered a ping behind the notice, and every value that came before that answer has been taken up.
class Unmapper {
 public:
  Unmapper(Link& link, SegmentTable& segments, const Arena& arena)
      : link_(link), segments_(segments), arena_(arena) {}

  // Unmaps what the broker has forgotten, and tells it to forget what has been unused for so many ticks.
  void advance(std::uint32_t idle_ticks) REQUIRES(connection_lock);
  [[nodiscard]] bool has_news() const REQUIRES(connection_lock) { return has_news_; }
  // It waits for the broker.
  void unmap_all_unused() REQUIRES(connection_lock);

 private:
  Link& link_;
  SegmentTable& segments_;
  const Arena& arena_;
  // Of telling the broker to forget mappings: the last one, and the last that it has answered.
  std::uint64_t last_round_ GUARDED_BY(connection_lock) = 0;
  std::uint64_t heard_round_ GUARDED_BY(connection_lock) = 0;
  bool has_news_ GUARDED_BY(connection_lock) = false;
};

}  // namespace tensorbus::detail
