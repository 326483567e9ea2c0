#include "daemon/core/boards.h"

#include <algorithm>

#include "base/errors.h"
#include "daemon/core/restorer.h"

namespace tensorbus::core {
namespace {

// Each request of a peer has all its boards audited.
constexpr std::size_t most_seats_of_a_peer = 64;
constexpr std::chrono::seconds idle_period{1};

}  // namespace

std::uint64_t Boards::open_lane(PeerId peer, const BoardsChannel& channel, base::SharedFd file) {
  if (const Board* old = find(channel.queue); old != nullptr && old->has_lane_of(peer)) recall(channel.queue);
  Board* board = touch(channel.queue);
  if (*files_ + 2 > options_.most_files || !may_sit(peer, board) ||
      parts_.accounts.limit(peer, Resource::queued_bytes)->is_spent()) {
    throw base::error(ErrorCode::unavailable, "there is no room for another lane");
  }
  proto::check_lane_file(*file);
  if (board == nullptr) {
    auto made =
        std::make_unique<Board>(parts_.recorder.new_number(), channel, counted(options_.make_file()), parts_);
    boards_.emplace(&channel.queue, Entry{std::move(made)});
    board = touch(channel.queue);
  }
  seat(peer, *board);
  serve(*board);
  board->add_lane(peer, counted(std::move(file)));
  return board->number();
}

void Boards::seat_receiver(PeerId peer, const Queue& queue, BoardWish wish) {
  Board* const board = touch(queue);
  if (board == nullptr || !may_sit(peer, board)) return;
  const bool knows_board = wish.board == board->number() && board->seat_of(peer);
  if (!knows_board) seat(peer, *board);
  board->share_lanes(peer, knows_board ? wish.known_lanes : 0);
}

bool Boards::may_sit(PeerId peer, const Board* board) const {
  if (board != nullptr && board->seat_of(peer)) return true;
  const auto seats = seats_.find(peer);
  return (board == nullptr || board->has_free_seat()) &&
         (seats == seats_.end() || seats->second.size() < most_seats_of_a_peer);
}

void Boards::seat(PeerId peer, Board& board) {
  if (!board.seat_of(peer)) seats_[peer].push_back(&board);
  board.seat(peer);
}

void Boards::note_quiet(HandleKey key, const Queue& queue, std::uint64_t board) {
  if (has_seat(key.first, queue) && find(queue)->number() == board) touch(queue)->set_quiet(key, true);
}

void Boards::note_not_quiet(HandleKey key, const Queue& queue) {
  if (Board* board = touch(queue)) board->set_quiet(key, false);
}

bool Boards::has_seat(PeerId peer, const Queue& queue) const {
  const Board* const board = find(queue);
  return board != nullptr && board->seat_of(peer);
}

void Boards::audit(PeerId peer) {
  const auto seats = seats_.find(peer);
  if (seats == seats_.end()) return;
  catch_up(seats->second);
  for (Board* board : seats->second) serve(*board);
  recall_troubled();
}

void Boards::audit_all() {
  for (const auto& [queue, entry] : boards_) catch_up({entry.board.get()});
}

// P takes a storage from board A and sends it on at board B, which is audited first. B then waits for P's
// other boards. A value can wait only for what happened before it, so this ends with all that was there at
// the start.
void Boards::catch_up(std::vector<Board*> boards) {
  Blocked blocked;
  do {
    blocked.clear();
    bool has_news = false;
    for (std::size_t at = 0; at < boards.size(); ++at) {
      Board& board = *boards[at];
      const Board::Audit audit = board.audit();
      has_news |= audit.has_news;
      if (audit.has_news) unpublished_.insert(&board.queue());
      if (board.must_end()) troubled_.insert(&board.queue());
      if (!audit.waits_for) continue;
      blocked.emplace(&board, *audit.waits_for);
      for (Board* other : seats_.at(*audit.waits_for)) {
        if (std::ranges::find(boards, other) == boards.end()) boards.push_back(other);
      }
    }
    if (!blocked.empty() && !has_news) cause_of(blocked).skip();
  } while (!blocked.empty());
}

// A false entry holds up its board, and so the sound values that were taken after it and sent on elsewhere.
Board& Boards::cause_of(const Blocked& blocked) const {
  Board* board = blocked.begin()->first;
  for (std::set<Board*> seen; seen.insert(board).second;) {
    const std::vector<Board*>& senders_boards = seats_.at(blocked.at(board));
    const auto earlier = std::ranges::find_if(
        senders_boards, [&](Board* other) { return other != board && blocked.contains(other); });
    if (earlier != senders_boards.end()) board = *earlier;
  }
  return *board;
}

base::SharedFd Boards::counted(base::SharedFd file) const {
  const base::Fd* const descriptor = file.get();
  ++*files_;
  return {descriptor, [kept = std::move(file), files = files_](const base::Fd* /*last*/) mutable {
            kept.reset();
            --*files;
          }};
}

std::size_t Boards::count(const Queue& queue) {
  Board* const board = touch(queue);
  if (board == nullptr) return 0;
  catch_up({board});
  return board->admitted().values().size();
}

void Boards::pull(const Queue& queue, std::uint64_t depth) {
  Board* const board = touch(queue);
  if (board == nullptr || queue.values().size() >= depth) return;
  catch_up({board});
  while (queue.values().size() < depth && board->pull()) {
  }
}

void Boards::serve(const Queue& queue) {
  if (Board* board = touch(queue)) serve(*board);
}

void Boards::serve(Board& board) {
  if (!board.queue().has_waiters() && !board.has_announced_waiter()) return;
  unpublished_.insert(&board.queue());
  if (board.queue().has_waiters()) board.announce_waiter();
  catch_up({&board});
  while (board.queue().has_waiters() && board.pull()) {
  }
}

void Boards::recall(const Queue& queue) {
  Board* const board = touch(queue);
  if (board == nullptr) return;
  // Only a process that scribbles can keep a board open for longer than it has slots.
  for (std::uint64_t tries = 0; tries <= proto::board_slots && !board->close(); ++tries) catch_up({board});
  while (board->pull()) {
  }
  for (const PeerId peer : board->peers()) {
    std::erase(seats_.at(peer), board);
    if (seats_.at(peer).empty()) seats_.erase(peer);
  }
  unpublished_.erase(&queue);
  troubled_.erase(&queue);
  boards_.extract(&queue).mapped().board->end();
}

void Boards::recall_troubled() {
  while (!troubled_.empty()) recall(**troubled_.begin());
}

void Boards::recall_all() {
  for (const auto& [peer, seat] : std::exchange(lost_seats_, {})) parts_.outbox.board_gone(peer, seat);
  while (!boards_.empty()) recall(*boards_.begin()->first);
}

void Boards::advance(Time now) {
  constexpr unsigned turns_for_a_random_recall = 16;
  if (options_.recalls_at_random) {
    for (const auto& [queue, entry] : boards_) {
      if (random_() % turns_for_a_random_recall == 0) troubled_.insert(queue);
    }
  }
  if (!boards_.empty() && now >= next_look_) {
    next_look_ = now + idle_period;
    audit_all();
    for (auto& [queue, entry] : boards_) {
      const std::uint64_t sent = entry.board->values_sent();
      if (std::exchange(entry.sent_by_last_look, sent) == sent) troubled_.insert(queue);
    }
  }
  recall_troubled();
}

std::optional<Time> Boards::next_deadline() const {
  return boards_.empty() ? std::nullopt : std::optional(next_look_);
}

void Boards::publish() {
  for (const Queue* queue : unpublished_) boards_.at(queue).board->publish();
  unpublished_.clear();
}

const Board* Boards::find(const Queue& queue) const {
  const auto found = boards_.find(&queue);
  return found == boards_.end() ? nullptr : found->second.board.get();
}

Board* Boards::touch(const Queue& queue) {
  const auto found = boards_.find(&queue);
  if (found == boards_.end()) return nullptr;
  unpublished_.insert(&queue);
  return found->second.board.get();
}

void Boards::save(Recorder& recorder) const {
  for (const auto& [queue, entry] : boards_) entry.board->save(recorder);
}

bool Boards::restore(Restorer& restorer, const records::Board& saved, const BoardsChannel& channel) {
  const base::SharedFd file = restorer.file_named(saved.file);
  if (!file) {
    for (const auto& [peer, lane] : saved.seats)
      lost_seats_.push_back({peer, {channel.serial, saved.number}});
    return false;
  }
  auto board = std::make_unique<Board>(saved.number, channel, file, parts_);
  board->restore(restorer, saved);
  check_record(!boards_.contains(&channel.queue), "second board");
  for (const PeerId peer : board->peers()) seats_[peer].push_back(board.get());
  boards_.emplace(&channel.queue, Entry{std::move(board)});
  return true;
}

}  // namespace tensorbus::core
