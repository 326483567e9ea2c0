#include "client/src/lanes/board_user.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/cuda/driver.h"
#include "client/src/link/counted.h"

namespace tensorbus::detail {
namespace {

using namespace std::chrono_literals;

// After a refusal, or a failure to map.
constexpr std::uint32_t values_until_next_try = 1024;

bool fits_lane(proto::EntryParts parts, std::span<const SharedStorage> storages) {
  const auto may_take_lane = [](const SharedStorage& storage) { return proto::may_take_lane(storage->spec); };
  return proto::Lane::lines_for(parts) * proto::lane_line_bytes <= proto::max_lane_entry_bytes &&
         std::ranges::all_of(storages, may_take_lane);
}

// Only the socket's order tells a process that pins pages of a punch before a storage in new pages comes. And
// only a Receive has the broker report a watched handle as readable again.
bool may_take_from_board(const Handle& handle) { return !handle.readable && !cuda::is_started(); }

// A board wakes its senders in no order, and only a thread.
bool may_wait_at_board(const Handle& sender) {
  return sender.role != wire::Open::CALLER && sender.role != wire::Open::ANSWERER &&
         ParkedCall::of_this_thread() == nullptr;
}

}  // namespace

bool BoardUser::send(Handle& handle, const wire::Bundle& bundle, std::span<const SharedStorage> storages,
                     Wait& wait) {
  const proto::EntryParts parts{bundle.storages(), bundle.nodes(), bundle.metadata()};
  if (!fits_lane(parts, storages)) {
    sends_until_asking_ = std::max(sends_until_asking_, after_values_);
    return false;
  }
  if (!is_on_lane_ && !is_asking_ && --sends_until_asking_ == 0) ask_for_lane(handle, wait);
  do {
    if (!await_room(handle, wait, proto::Lane::lines_for(parts))) return false;
  } while (!seat_->commit(parts));
  announce(handle);
  memory_.note_sent(storages);
  memory_.note_passed_on(storages);
  if (seat_->must_nudge()) nudge();
  return true;
}

// A worker that is woken for each call of a burst spends more on its wake-ups than on the calls.
void BoardUser::announce(const Handle& sender) {
  constexpr std::uint32_t most_unannounced = 16;
  if (++unannounced_ == most_unannounced || !sender.is_in_a_burst) return announce_now();
  if (std::exchange(announces_soon_, true)) return;
  link_.leave_to_a_loop([user = weak_from_this()]() REQUIRES(connection_lock) {
    const auto alive = user.lock();
    if (!alive) return;
    alive->announces_soon_ = false;
    alive->announce_now();
  });
}

void BoardUser::announce_now() {
  const std::uint32_t values = std::exchange(unannounced_, 0);
  if (seat_ && values > 0 && seat_->announce(values)) nudge();
}

bool BoardUser::await_room(Handle& handle, Wait& wait, std::size_t lines) {
  // A receiver may be stopped between its take and its ring.
  constexpr auto longest_sleep = 100ms;
  using Finding = Seat::Sight::Finding;
  if (is_on_lane_) keep_in_touch();
  for (bool has_nudged = false; is_on_lane_;) {
    throw_if_ended(handle);
    give_up_credit(handle);
    const Seat::Sight sight = seat_->look_for_room(lines);
    if (sight.finding == Finding::go) return true;
    if (sight.finding == Finding::ask_the_broker || !may_wait_at_board(handle)) return false;
    if (wait.is_over()) {
      if (sight.finding != Finding::wait) return false;
      throw base::error(ErrorCode::timeout, "channel {} is full", base::quote(handle.name));
    }
    if (sight.finding == Finding::wait_for_audit && !std::exchange(has_nudged, true)) nudge();
    await_change(sight, seat_->board().room, for_room_, wait, Clock::now() + longest_sleep);
  }
  throw_if_ended(handle);
  return false;
}

bool BoardUser::receive(Handle& handle, std::size_t most, Wait& wait, const Taker& taker) {
  using Finding = Seat::Sight::Finding;
  // Senders refill the board meanwhile, and a batch is to be no more than the channel holds.
  if (seat_) most = std::min<std::size_t>(most, seat_->capacity());
  std::size_t taken = 0;
  if (seat_) keep_in_touch();
  while (seat_ && may_take_from_board(handle) && !handle.has_unconfirmed_returns() && taken < most) {
    throw_if_ended(handle);
    if (handle.sent == 0 || is_on_lane_) give_up_credit(handle);
    const Seat::Sight sight = seat_->look_for_value();
    if (sight.finding == Finding::go) {
      const auto take = [&] { return seat_->take(sight); };
      if (seat_->copy_value(sight, copy_) && taker(copy_, std::cref(take))) {
        ++taken;
      } else if (!sight.has_changed()) {
        break;
      }
    } else if (taken > 0 || sight.finding == Finding::ask_the_broker) {
      break;
    } else if (wait.is_over()) {
      return sight.finding == Finding::wait;
    } else {
      await_change(sight, seat_->board().arrivals, for_values_, wait);
    }
  }
  if (taken == 0) throw_if_ended(handle);
  if (seat_) seat_->wake_others();
  return taken > 0;
}

void BoardUser::await_change(const Seat::Sight& sight, proto::Bell& bell, Yielder& yielder, Wait& wait,
                             Clock::time_point until) {
  const std::shared_ptr<Seat> stays_mapped = seat_;
  const Counted waiting(waits_);
  until = std::min(until, wait.deadline);
  const std::uint32_t rings = bell.rings();
  const auto has_changed = [&] { return sight.has_changed() || bell.rings() != rings; };
  bool signalled = false;
  const Clock::time_point now = yielder.wait(link_.mutex(), until, has_changed,
                                             [&] { signalled = bell.sleep(rings, until, has_changed); });
  wait.note_wake_up(signalled, now);
}

// The reply shows that the broker has handled all that this process sent before. A broker that is slow to
// give it, or stopped, must not hold up a sender that has credit.
void BoardUser::ask_for_lane(const Handle& handle, const Wait& wait) {
  constexpr auto patience = 5ms;
  sends_until_asking_ = values_until_next_try;
  wire::Request request;
  base::SharedFd file;
  const std::uint64_t board = seat_ && seat_->has_own_lane() ? seat_->board_number() : 0;
  if (board != 0) {
    request.mutable_ping();
  } else {
    try {
      file = std::make_shared<base::Fd>(proto::create_lane_file());
      base::SharedPages lane(*file, proto::lane_bytes, PROT_READ | PROT_WRITE);
      proto::seal_lane_file(*file);
      offered_lane_ = std::move(lane);
    } catch (const Error&) {
      return;
    }
    request.set_open_lane(handle.id);
  }
  is_asking_ = true;
  const auto on_reply = [user = weak_from_this(), board, sends = socket_sends_](const wire::Reply& reply)
                            REQUIRES(connection_lock) {
                              if (const auto alive = user.lock()) alive->on_barrier(reply, board, sends);
                            };
  link_.call_unattended(request, on_reply, std::move(file));
  link_.wait_until(std::min(Clock::now() + patience, wait.blocks ? wait.deadline : never),
                   [this] { return !is_asking_; });
}

void BoardUser::on_barrier(const wire::Reply& reply, std::uint64_t board, std::uint64_t socket_sends) {
  is_asking_ = false;
  std::optional<base::SharedPages> lane = std::exchange(offered_lane_, std::nullopt);
  if (reply.has_failure() || !seat_ || seat_->board_number() != (lane ? reply.number() : board)) return;
  if (lane) seat_->set_own_lane(std::move(*lane));
  is_on_lane_ = socket_sends == socket_sends_;
  sends_until_asking_ = after_values_;
}

void BoardUser::note_socket_send() {
  ++socket_sends_;
  is_on_lane_ = false;
}

void BoardUser::note_socket_receive(const Handle& handle, wire::Receive& request) {
  if (!may_take_from_board(handle)) return;
  if (seat_) {
    request.mutable_wish()->set_board(seat_->board_number());
    request.mutable_wish()->set_known_lanes(seat_->known_lanes());
  } else if (receives_until_asking_ > 1) {
    --receives_until_asking_;
  } else {
    request.mutable_wish();
  }
}

// This process may tell another that the values are back, whose try_recv must then ask the broker.
void BoardUser::note_put_back() {
  if (seat_) seat_->board().has_returns = 1;
}

void BoardUser::on_seat(const wire::Seat& place, const base::Fd& file) try {
  if (seat_ && seat_->board_number() == place.board()) return;
  leave_seat();
  seat_ = std::make_shared<Seat>(place, file);
} catch (const Error&) {
  receives_until_asking_ = values_until_next_try;
}

void BoardUser::on_lane(const wire::Seat& sender, const base::Fd& file) {
  if (seat_ && seat_->board_number() == sender.board()) seat_->add_senders_lane(sender.number(), file);
}

void BoardUser::on_board_gone(std::uint64_t board) {
  if (seat_ && seat_->board_number() == board) leave_seat();
}

void BoardUser::leave_seat() {
  wake_waits();
  seat_.reset();
  is_on_lane_ = false;
}

void BoardUser::wake_waits() {
  if (!seat_ || waits_ == 0) return;
  seat_->board().arrivals.ring_anyway();
  seat_->board().room.ring_anyway();
}

// With credit, the handle could send more than the channel takes. And while any handle has some, an empty
// board does not show that the channel is empty.
void BoardUser::give_up_credit(Handle& handle) {
  if (handle.gave_up_credit_at == seat_->board_number() || handle.waits_for_room > 0) return;
  handle.gave_up_credit_at = seat_->board_number();
  wire::Request request;
  request.mutable_give_up_credit()->set_handle(handle.id);
  request.mutable_give_up_credit()->set_board(seat_->board_number());
  link_.notify(request);
}

void BoardUser::keep_in_touch() {
  memory_.send_releases_if_many();
  link_.read_events_now_and_then();
}

void BoardUser::nudge() {
  wire::Request request;
  request.mutable_nudge();
  link_.notify(request);
}

void BoardUser::throw_if_ended(const Handle& handle) const {
  if (handle.is_closed()) throw base::error(ErrorCode::closed, "the handle was closed during the wait");
  link_.throw_if_lost();
}

void BoardUser::after_fork_in_child() {
  if (seat_) seat_->after_fork_in_child();
  if (offered_lane_) offered_lane_->after_fork_in_child();
  waits_ = 0;
  leave_seat();
  offered_lane_.reset();
  is_asking_ = announces_soon_ = false;
  sends_until_asking_ = receives_until_asking_ = after_values_;
}

}  // namespace tensorbus::detail
