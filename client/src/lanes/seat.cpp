#include "client/src/lanes/seat.h"

#include "proto/limits.h"

namespace tensorbus::detail {
namespace {

using proto::BoardStatus;
using proto::Slot;
using Finding = Seat::Sight::Finding;

constexpr std::uint64_t lane_lines = proto::lane_bytes / proto::lane_line_bytes;

bool is_ready(Slot slot, std::uint64_t number) {
  return slot.lap == Slot::lap_of(number) && slot.state == Slot::ready;
}

}  // namespace

Seat::Seat(const wire::Seat& place, const base::Fd& board_file)
    : board_number_(place.board()),
      capacity_(place.capacity()),
      number_(static_cast<proto::SeatNumber>(place.number())),
      pages_(board_file, sizeof(proto::Board), PROT_READ | PROT_WRITE) {}

void Seat::add_senders_lane(std::uint32_t sender, const base::Fd& file) try {
  if (sender >= proto::board_seats || lanes_[sender]) return;
  known_lanes_ |= std::uint64_t{1} << sender;
  lanes_[sender].emplace(file, proto::lane_bytes, PROT_READ);
} catch (const Error&) {
  lanes_[sender].reset();
}

Slot Seat::skip_to(Slot::State last, std::uint64_t& number) const {
  for (std::uint64_t steps = 0; steps < 2 * proto::board_slots; ++steps, ++number) {
    const Slot slot = board().slot(number);
    const std::uint32_t lap = Slot::lap_of(number);
    if (slot.lap < lap || (slot.lap == lap && (slot.state <= last || slot.state == Slot::closed)))
      return slot;
    // The broker frees slots in order, so all is over up to this slot's last value.
    if (slot.lap > lap) number += (slot.lap - lap - 1) * proto::board_slots;
  }
  return Slot().with(Slot::closed);
}

Seat::Sight Seat::look_for_value() {
  const Slot slot = skip_to(Slot::ready, next_to_take_);
  // Board::pull() says why the status is read last.
  Sight sight{&board(), next_to_take_, slot, board().status};
  if (sight.status.queued > 0 || sight.status.has(BoardStatus::pulling) ||
      sight.status.has(BoardStatus::recalled) || slot.state == Slot::closed || board().has_returns != 0) {
    return sight;
  }
  if (is_ready(slot, next_to_take_)) {
    sight.finding = Finding::go;
  } else {
    sight.finding = sight.status.has(BoardStatus::socket_in_use) ? Finding::wait_or_ask : Finding::wait;
  }
  return sight;
}

bool Seat::copy_value(const Sight& sight, proto::LaneEntry& copy) const {
  const proto::SeatNumber sender = sight.slot.sender;
  return sender < proto::board_seats && lanes_[sender] &&
         lanes_[sender]->as<proto::Lane>().read(sight.slot.line, sight.number, copy);
}

bool Seat::take(const Sight& sight) {
  Slot expected = sight.slot;
  if (!board().slot(sight.number).compare_exchange_strong(expected, sight.slot.taken_by(number_)))
    return false;
  next_to_take_ = sight.number + 1;
  return true;
}

// Sender A is stopped between its commit and its ring. B's ring then wakes one receiver, which takes A's
// value. So a receiver that leaves a value behind rings too.
void Seat::wake_others() {
  board().room.ring(1);
  if (!board().arrivals.has_sleepers()) return;
  if (const Slot next = skip_to(Slot::ready, next_to_take_); is_ready(next, next_to_take_))
    board().arrivals.ring(1);
}

Seat::Sight Seat::look_for_room(std::size_t lines) {
  Sight sight{};
  // A pull empties slots before the status counts their values, so the slots count only between two equal
  // readings of that.
  do {
    const BoardStatus status = board().status;
    const Slot next = skip_to(Slot::free, next_to_send_);
    sight = {&board(), next_to_send_, next, status};
    const bool is_open = next == Slot::free_for(next_to_send_) ||
                         (next.lap + 1 == Slot::lap_of(next_to_send_) && next.state != Slot::closed);
    if (status.has(BoardStatus::recalled) || !is_open) return sight;
    const std::uint64_t room = capacity_ - std::min<std::uint64_t>(capacity_, status.queued);
    // Values are taken in order, so there is room unless the one that many places back is still there.
    if (room > 0 && room <= next_to_send_) {
      sight.number = next_to_send_ - room;
      sight.slot = board().slot(sight.number);
    }
    if (room == 0 || is_ready(sight.slot, sight.number)) {
      sight.finding = Finding::wait;
    } else if (status.has(BoardStatus::pulling)) {
      sight.finding = Finding::wait_or_ask;
    } else if (const std::optional<std::uint64_t> oldest = value_in_the_way(next, lines)) {
      sight.number = *oldest;
      sight.slot = board().slot(*oldest);
      // A backlog that outgrows the board moves to the broker's queue.
      sight.finding = is_ready(sight.slot, *oldest) ? Finding::ask_the_broker : Finding::wait_for_audit;
    } else {
      sight.finding = Finding::go;
    }
  } while (board().status.load() != sight.status ||
           (sight.finding == Finding::wait_for_audit && sight.slot.lap > Slot::lap_of(sight.number)));
  return sight;
}

// An entry does not wrap around the lane's end.
std::uint64_t Seat::start_for(std::size_t lines) const {
  return next_line_ % lane_lines + lines > lane_lines ? proto::round_up(next_line_, lane_lines) : next_line_;
}

std::optional<std::uint64_t> Seat::value_in_the_way(Slot next_slot, std::size_t lines) {
  if (next_slot.lap < Slot::lap_of(next_to_send_)) return next_to_send_ - proto::board_slots;
  const std::uint64_t end = start_for(lines) + lines;
  for (; !own_entries_.empty() && end - own_entries_.front().first_line > lane_lines;
       own_entries_.pop_front()) {
    const std::uint64_t oldest = own_entries_.front().number;
    if (board().slot(oldest).load().lap <= Slot::lap_of(oldest)) return oldest;
  }
  return std::nullopt;
}

bool Seat::commit(proto::EntryParts parts) {
  const std::size_t lines = proto::Lane::lines_for(parts);
  const std::uint64_t start = start_for(lines);
  const auto line = static_cast<std::uint16_t>(start % lane_lines);
  own_lane_->as<proto::Lane>().write(line, next_to_send_, parts);
  Slot expected = Slot::free_for(next_to_send_);
  if (!board()
           .slot(next_to_send_)
           .compare_exchange_strong(expected, {expected.lap, line, number_, Slot::ready}))
    return false;
  own_entries_.push_back({next_to_send_++, start});
  next_line_ = start + lines;
  return true;
}

// The broker should free slots and lines well before they run out.
bool Seat::must_nudge() {
  const bool is_due =
      next_to_send_ % (proto::board_slots / 4) == 0 || next_line_ - nudged_at_line_ >= lane_lines / 4;
  if (is_due) nudged_at_line_ = next_line_;
  return is_due;
}

bool Seat::announce(std::uint32_t values) const {
  board().arrivals.ring(values);
  return board().status.load().has(BoardStatus::broker_waits);
}

void Seat::after_fork_in_child() {
  pages_.after_fork_in_child();
  if (own_lane_) own_lane_->after_fork_in_child();
  for (std::optional<base::SharedPages>& lane : lanes_) {
    if (lane) lane->after_fork_in_child();
  }
}

}  // namespace tensorbus::detail
