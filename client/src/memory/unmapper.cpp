#include "client/src/memory/unmapper.h"

namespace tensorbus::detail {

void Unmapper::advance(std::uint32_t idle_ticks) {
  has_news_ = false;
  if (!link_.calls().has_values_to_take_up()) segments_.remove_forgotten(heard_round_);
  const std::vector<proto::SegmentId> unused = segments_.forget_unused(
      idle_ticks, last_round_ + 1, [this](proto::SegmentId id) { return arena_.has(id); });
  if (unused.empty()) return;
  wire::Request request;
  for (const proto::SegmentId segment : unused) {
    request.set_forget_segment(segment);
    link_.queue(request);
  }
  request.mutable_ping();
  link_.call_unattended(request,
                        [this, round = ++last_round_](const auto& /*reply*/) REQUIRES(connection_lock) {
                          heard_round_ = round;
                          has_news_ = true;
                          link_.note_chore();
                        });
}

void Unmapper::unmap_all_unused() {
  advance(0);
  link_.sync();
  advance(0);
}

}  // namespace tensorbus::detail
