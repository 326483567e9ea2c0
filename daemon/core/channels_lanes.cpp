// Where Channels meets Boards.
#include <algorithm>

#include "base/errors.h"
#include "daemon/core/channels.h"
#include "daemon/core/restorer.h"

namespace tensorbus::core {

std::uint64_t Channels::open_lane(HandleKey key, base::SharedFd file) {
  const Handle& sender = sender_at(key);
  Route& route = *sender.route;
  if (route.kind == RouteKind::topic || (sender.answers && sender.answers->is_spent()) ||
      route.state != ChannelState::open || route.had_damaged_board)
    throw base::error(ErrorCode::unavailable, "{} can have no lanes", route.describe());
  return boards_.open_lane(key.first, for_board(route), std::move(file));
}

void Channels::seat_receiver(HandleKey key, BoardWish wish) {
  boards_.seat_receiver(key.first, *receiver_at(key).queue, wish);
}

void Channels::give_up_credit(HandleKey key, std::uint64_t board) {
  Handle& handle = sender_at(key);
  handle.limit = handle.sent;
  handle.save(recorder_);
  if (handle.queue != nullptr) boards_.note_quiet(key, *handle.queue, board);
}

BoardsChannel Channels::for_board(Route& route) {
  const auto on_recall = [this, &route](std::uint64_t values_sent, bool is_damaged) {
    route.sent += values_sent;
    routes_.note_tally(route);
    if (is_damaged) note_damaged_board(route);
  };
  const auto may_admit = [&route](PeerId sender, std::string_view metadata) {
    return route.admit_from_board(sender, metadata);
  };
  const auto on_taken = [&route](PeerId taker, std::string_view metadata) {
    if (route.kind == RouteKind::service) route.note_taken(taker, metadata);
  };
  return {route.queue(), route.number, route.serial, [&route] { return route.handle_count(); },
          may_admit,     on_taken,     on_recall};
}

void Channels::note_damaged_board(Route& route) {
  route.had_damaged_board = true;
  route.has_untold_loss = route.kind != RouteKind::service;
  routes_.note_change(route);
  outbox_.report_damage(route.loss().what());
  if (route.kind == RouteKind::inbox) state_.damaged_inboxes.push_back(route.serial);
  for (const auto& [serial, caller] : route.callers) {
    const std::shared_ptr<Route> inbox = routes_.unlisted(serial);
    if (!inbox) continue;
    inbox->had_damaged_board = inbox->has_untold_loss = true;
    routes_.note_change(*inbox);
    state_.damaged_inboxes.push_back(serial);
  }
}

void Channels::tell_callers_of_damage() {
  for (const std::uint64_t serial : std::exchange(state_.damaged_inboxes, {})) {
    const std::shared_ptr<Route> inbox = routes_.unlisted(serial);
    if (!inbox || !inbox->has_untold_loss) continue;
    boards_.recall(inbox->queue());
    if (inbox->queue().refuse_receivers([](HandleKey /*any*/) { return true; }, inbox->loss()) == 0) continue;
    inbox->has_untold_loss = false;
    routes_.note_change(*inbox);
  }
}

void Channels::leave_board(const Handle& handle) {
  if (handle.queue == nullptr) return;
  boards_.note_not_quiet(handle.key, *handle.queue);
  if (boards_.has_seat(handle.key.first, *handle.queue) && is_peers_last(handle))
    boards_.recall(*handle.queue);
}

void Channels::restore_board(Restorer& restorer, const records::Board& saved, Route& route) {
  check_record(route.kind != RouteKind::topic, "board");
  for (const auto& [peer, lane] : saved.seats) {
    check_record(
        std::ranges::count(route.senders, peer, [](const Handle* handle) { return handle->key.first; }) > 0,
        "seat");
  }
  if (!boards_.restore(restorer, saved, for_board(route))) note_damaged_board(route);
}

}  // namespace tensorbus::core
