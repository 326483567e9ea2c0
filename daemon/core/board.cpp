#include "daemon/core/board.h"

#include <algorithm>

#include "daemon/core/restorer.h"
#include "proto/protocol_error.h"
#include "proto/tables.h"

namespace tensorbus::core {

using proto::BoardStatus;
using proto::Slot;

Board::Board(std::uint64_t number, BoardsChannel channel, const base::SharedFd& file, Parts parts)
    : channel_(std::move(channel)),
      parts_(parts),
      state_{file,
             {*file, sizeof(proto::Board), PROT_READ | PROT_WRITE},
             {number, {Queue::unlimited}, parts.storages, parts.outbox, parts.recorder}} {
  record(parts_.recorder);
}

std::optional<proto::SeatNumber> Board::seat_of(PeerId peer) const {
  const auto found = std::ranges::find(state_.seats, peer, &Seat::peer);
  if (found == state_.seats.end()) return std::nullopt;
  return static_cast<proto::SeatNumber>(found - state_.seats.begin());
}

bool Board::has_lane_of(PeerId peer) const {
  const auto seat = seat_of(peer);
  return seat && state_.seats[*seat].lane;
}

std::vector<PeerId> Board::peers() const {
  std::vector<PeerId> all(state_.seats.size());
  std::ranges::transform(state_.seats, all.begin(), &Seat::peer);
  return all;
}

void Board::seat(PeerId peer) {
  if (!seat_of(peer)) {
    state_.seats.push_back({peer, parts_.accounts.limit(peer, Resource::queued_bytes)});
    parts_.storages.note_seated(peer);
    record(parts_.recorder);
  }
  parts_.outbox.share_board(peer, {channel_.serial, number(), seat_of(peer).value(), queue().capacity()},
                            state_.file);
}

void Board::add_lane(PeerId peer, base::SharedFd file) {
  Seat& seat = state_.seats[seat_of(peer).value()];
  seat.lane.emplace(*file, proto::lane_bytes, PROT_READ);
  seat.lane_file = std::move(file);
  record(parts_.recorder);
}

void Board::share_lanes(PeerId peer, std::uint64_t known) {
  for (std::size_t seat = 0; seat < state_.seats.size(); ++seat) {
    if (const base::SharedFd& file = state_.seats[seat].lane_file; file && (known >> seat & 1) == 0)
      parts_.outbox.share_lane(peer, {channel_.serial, number(), static_cast<proto::SeatNumber>(seat)}, file);
  }
}

void Board::set_quiet(HandleKey key, bool is_quiet) {
  if (is_quiet) {
    state_.quiet.insert(key);
  } else {
    state_.quiet.erase(key);
  }
}

Board::Audit Board::audit() {
  const std::uint64_t first_before = state_.first;
  const std::uint64_t sent_before = values_sent();
  Admission last = Admission::done;
  while (last == Admission::done) {
    if (state_.admitted.values().empty() || !retire_oldest()) last = admit_next();
  }
  Audit result{.has_news = state_.first != first_before || values_sent() != sent_before};
  if (result.has_news) record(parts_.recorder);
  if (last == Admission::blocked) {
    result.has_news |= std::exchange(state_.blocked_at, values_sent()) != values_sent();
    result.waits_for = state_.blocked_sender;
  }
  return result;
}

Board::Admission Board::admit_next() {
  const std::uint64_t next = values_sent();
  const Slot slot = shared().slot(next);
  // The last broker may have retired a value, and died before it freed the slot.
  if (next == state_.freed + proto::board_slots || slot.lap + 1 == Slot::lap_of(next) ||
      slot == Slot::free_for(next) || slot == Slot::free_for(next).with(Slot::closed)) {
    return Admission::no_value;
  }
  try {
    return admit(slot);
  } catch (const proto::ProtocolError&) {
    skip();
    return Admission::done;
  }
}

Board::Admission Board::admit(Slot slot) {
  const std::uint64_t next = values_sent();
  const Seat* const sender = slot.sender < state_.seats.size() ? &state_.seats[slot.sender] : nullptr;
  if (sender == nullptr || !sender->lane || !sender->lane->as<proto::Lane>().read(slot.line, next, entry_))
    throw proto::ProtocolError("a slot names no entry");
  const std::vector<proto::StorageSpec> specs = proto::read_storages(entry_.storages);
  if (!std::ranges::all_of(specs, proto::may_take_lane))
    throw proto::ProtocolError("a storage cannot take a lane");
  if (!parts_.storages.can_admit(sender->peer, specs) || !channel_.may_admit(sender->peer, entry_.metadata)) {
    if (state_.is_damaged) throw proto::ProtocolError("a sender does not hold a storage");
    state_.blocked_sender = sender->peer;
    return Admission::blocked;
  }
  std::vector<Hold> holds;
  holds.reserve(specs.size());
  for (const proto::StorageSpec& spec : specs) holds.push_back(parts_.storages.admit(sender->peer, spec));
  // Most values have been taken by now, and the broker need not keep those.
  if (const Seat* taker = state_.admitted.values().empty() ? taker_of(slot, next) : nullptr) {
    parts_.storages.add_holds(taker->peer, holds);
    channel_.on_taken(taker->peer, entry_.metadata);
    ++state_.first;
    return Admission::done;
  }
  proto::check_tree(entry_.nodes, specs);
  state_.admitted.push(
      std::make_shared<Bundle>(Bundle{std::move(holds), entry_.storages, entry_.nodes, entry_.metadata}),
      sender->queued);
  return Admission::done;
}

// A bundle with no nodes keeps the place.
void Board::skip() {
  state_.is_damaged = true;
  state_.admitted.push(std::make_shared<Bundle>(), state_.seats.front().queued);
  record(parts_.recorder);
}

const Board::Seat* Board::taker_of(Slot slot, std::uint64_t number) const {
  const bool is_taken = slot.lap == Slot::lap_of(number) && slot.is_taken();
  return is_taken && slot.taker() < state_.seats.size() ? &state_.seats[slot.taker()] : nullptr;
}

bool Board::retire_oldest() {
  const Slot slot = shared().slot(state_.first);
  if (slot.lap == Slot::lap_of(state_.first) && slot.state == Slot::ready) return false;
  retire_oldest(slot);
  return true;
}

void Board::retire_oldest(Slot slot) {
  const SharedLimit sender = state_.admitted.values().front().charge.limit();
  const SharedBundle bundle = state_.admitted.take();
  if (const Seat* taker = taker_of(slot, state_.first)) {
    parts_.storages.add_holds(taker->peer, bundle->holds);
    channel_.on_taken(taker->peer, bundle->metadata);
  } else if (!bundle->nodes.empty()) {
    state_.is_damaged |= slot.lap != Slot::lap_of(state_.first) || slot.state != Slot::pulled;
    channel_.queue.push(bundle, sender);
  }
  ++state_.first;
}

// The broker pulls value 5, and receiver R then passes over that slot and sees 6. If R took 6, it could get 5
// from the queue afterwards. So the flag comes before the swap, and R reads the status after the slots.
bool Board::pull() {
  while (!state_.admitted.values().empty()) {
    raise(BoardStatus::pulling);
    Slot slot = shared().slot(state_.first);
    if (slot.state == Slot::ready &&
        shared().slot(state_.first).compare_exchange_strong(slot, slot.with(Slot::pulled))) {
      slot = slot.with(Slot::pulled);
    }
    const bool was_taken = taker_of(slot, state_.first) != nullptr;
    retire_oldest(slot);
    if (was_taken && !state_.admitted.values().empty()) continue;
    record(parts_.recorder);
    return !was_taken;
  }
  return false;
}

// A sender may be stopped just before its swap. That then fails, however late it comes.
bool Board::close() {
  raise(BoardStatus::recalled);
  const std::uint64_t next = values_sent();
  Slot slot = Slot::free_for(next);
  return next == state_.freed + proto::board_slots ||
         shared().slot(next).compare_exchange_strong(slot, slot.with(Slot::closed)) ||
         slot.lap + 1 == Slot::lap_of(next) || slot == Slot::free_for(next).with(Slot::closed);
}

void Board::end() {
  shared().arrivals.ring_anyway();
  shared().room.ring_anyway();
  for (const Seat& seat : state_.seats) parts_.outbox.board_gone(seat.peer, {channel_.serial, number()});
  parts_.recorder.add(records::GoneBoard{number()});
  channel_.on_recall(values_sent(), state_.is_damaged);
}

void Board::raise(BoardStatus::Flag flag) {
  if (state_.status.has(flag)) return;
  state_.status.flags |= flag;
  shared().status = state_.status;
}

void Board::publish() {
  const bool frees_slots = state_.freed < state_.first;
  for (; state_.freed < state_.first; ++state_.freed)
    shared().slot(state_.freed) = Slot::free_for(state_.freed + proto::board_slots);
  BoardStatus status{static_cast<std::uint32_t>(std::min<std::size_t>(queue().values().size(), UINT32_MAX))};
  if (queue().has_waiters()) status.flags |= BoardStatus::broker_waits;
  if (channel_.count_handles() > state_.quiet.size()) status.flags |= BoardStatus::socket_in_use;
  const bool has_changed = std::exchange(state_.status, status) != status;
  if (has_changed) shared().status = status;
  if (has_changed || frees_slots) shared().room.ring(proto::Bell::everyone);
  if (status.queued > 0) shared().arrivals.ring(status.queued);
}

bool Board::must_end() const {
  const auto is_braked = [](const Seat& seat) { return seat.lane && seat.queued->is_spent(); };
  return state_.is_damaged || Slot::lap_of(state_.first) > INT32_MAX ||
         std::ranges::any_of(state_.seats, is_braked);
}

void Board::record(Recorder& recorder) const {
  // The queue records itself. A successor recalls the board, and needs nothing after `is_damaged` for that.
  const auto& [file, pages, admitted, seats, first, is_damaged, freed, blocked_at, blocked_sender, quiet,
               status] = state_;
  records::Board saved{admitted.number(), channel_.route, recorder.name_of(file), first, is_damaged};
  for (const Seat& seat : seats) saved.seats.push_back({seat.peer, recorder.name_of(seat.lane_file)});
  recorder.add(saved);
}

void Board::save(Recorder& recorder) const {
  state_.admitted.save(recorder);
  record(recorder);
}

void Board::restore(Restorer& restorer, const records::Board& saved) {
  const auto queue = restorer.saved.queues.extract(saved.number);
  check_record(!queue.empty() && !saved.seats.empty() && saved.seats.size() <= proto::board_seats &&
                   queue.mapped().values.size() <= proto::board_slots,
               "board");
  state_.admitted.restore(restorer, queue.mapped());
  state_.first = state_.freed = saved.first;
  state_.is_damaged = saved.is_damaged;
  for (const auto& [peer, lanes_name] : saved.seats) {
    check_record(restorer.saved.peers.contains(peer) && !seat_of(peer), "seat");
    state_.seats.push_back({peer, parts_.accounts.limit(peer, Resource::queued_bytes)});
    if (base::SharedFd lane = restorer.file_named(lanes_name)) add_lane(peer, std::move(lane));
  }
  for (const Queue::Entry& value : state_.admitted.values())
    check_record(value.charge.limit() != nullptr, "value on a board");
}

}  // namespace tensorbus::core
