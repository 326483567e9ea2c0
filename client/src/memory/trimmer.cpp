#include "client/src/memory/trimmer.h"

namespace tensorbus::detail {

Clock::time_point Trimmer::next_deadline() const {
  return memory_.arena.may_have_idle_pieces() || memory_.gpu_arena.has_empty_segments() ? next_tick_ : never;
}

void Trimmer::trim_if_due() {
  constexpr std::chrono::seconds tick_period{1};
  constexpr std::uint32_t idle_ticks_before_trim = 3;
  if (next_deadline() == never) return;
  if (is_in_a_hurry()) return trim_all();
  if (Clock::now() < next_tick_) return;
  next_tick_ = Clock::now() + tick_period;
  memory_.arena.tick();
  memory_.gpu_arena.tick();
  trim(idle_ticks_before_trim);
}

void Trimmer::trim(std::uint32_t idle_ticks) {
  for (const proto::SegmentId idle : memory_.gpu_arena.take_idle(idle_ticks)) {
    memory_.segments.remove(idle);
    memory_.disown(idle);
  }
  std::vector<std::pair<Arena::IdlePieces, SharedMapping>> runs;
  for (const Arena::IdlePieces& idle : memory_.arena.take_idle(idle_ticks))
    runs.emplace_back(idle, memory_.segments.mapping(idle.segment));
  for (const auto& [idle, mapping] : runs) {
    bool is_punched = false;
    {
      const Unlocked unlocked(memory_.link.mutex());
      is_punched = mapping->punch(idle.pieces);
    }
    // The broker has crashed meanwhile, and its successor knows of no pieces to surrender.
    if (!memory_.arena.has(idle.segment)) continue;
    if (!is_punched) {
      memory_.arena.give_back({idle.segment, idle.pieces.offset(), idle.pieces.bytes()});
      continue;
    }
    wire::Request request;
    request.mutable_surrender()->set_segment(idle.segment);
    request.mutable_surrender()->set_first(idle.pieces.first);
    request.mutable_surrender()->set_count(idle.pieces.count);
    memory_.link.notify(request);
    memory_.arena.retire(idle);
  }
}

}  // namespace tensorbus::detail
