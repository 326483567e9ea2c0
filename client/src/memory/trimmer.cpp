#include "client/src/memory/trimmer.h"

#include <algorithm>
#include <set>

#include "proto/bundle.h"

namespace tensorbus::detail {

Clock::time_point Trimmer::next_deadline() const {
  const bool has_work = memory_.arena.may_have_idle_pieces() || memory_.gpu_arena.has_empty_segments() ||
                        memory_.segments.may_have_unused();
  return has_work ? next_tick_ : never;
}

void Trimmer::trim_if_due() {
  constexpr std::chrono::seconds tick_period{1};
  constexpr std::uint32_t idle_ticks_before_trim = 3;
  if (next_deadline() == never) return;
  if (is_in_a_hurry()) trim_all();
  const bool is_due = Clock::now() >= next_tick_;
  if (is_due) {
    next_tick_ = Clock::now() + tick_period;
    memory_.arena.tick();
    memory_.gpu_arena.tick();
    memory_.segments.tick();
    trim(idle_ticks_before_trim);
  }
  if (is_due || memory_.segments.is_crowded() || memory_.unmapper.has_news())
    memory_.unmapper.advance(memory_.segments.is_crowded() ? 0 : idle_ticks_before_trim);
}

void Trimmer::trim(std::uint32_t idle_ticks) {
  for (const proto::SegmentId idle : memory_.gpu_arena.take_idle(idle_ticks)) memory_.give_up(idle);
  std::set<proto::SegmentId> trimmed;
  for (const Arena::Idle& idle : memory_.arena.take_idle(idle_ticks)) {
    trimmed.insert(idle.segment);
    punch(idle) ? surrender(idle) : memory_.arena.keep(idle);
  }
  // Where nothing can be punched, as under gVisor, this is how memory comes back.
  for (const proto::SegmentId segment : trimmed) {
    if (memory_.arena.remove_if_unused(segment)) memory_.give_up(segment);
  }
}

bool Trimmer::punch(const Arena::Idle& idle) const {
  const SharedMapping mapping = memory_.segments.mapping(idle.segment);
  const Unlocked unlocked(memory_.link.mutex());
  return std::ranges::all_of(idle.ranges,
                             [&](Range range) { return mapping->punch(range.begin, range.size()); });
}

void Trimmer::surrender(const Arena::Idle& idle) {
  wire::Request request;
  for (const Range range : idle.ranges) {
    proto::write_pages(idle.is_whole ? *request.mutable_surrender() : *request.mutable_thin()->add_runs(),
                       idle.segment, {range.begin, range.end});
  }
  idle.is_whole ? memory_.link.notify(request)
                : memory_.link.call_unattended(request, [](const auto& /*reply*/) {});
  memory_.arena.retire(idle);
}

}  // namespace tensorbus::detail
