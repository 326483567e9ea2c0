#pragma once

#include <map>
#include <memory>
#include <random>
#include <set>
#include <vector>

#include "daemon/core/board.h"

namespace tensorbus::core {

struct LaneOptions {
  // After so many values on a channel, a client asks for a lane or a seat. With 0 it never does.
  std::uint32_t after_values = 0;
  // For all boards and lanes together.
  std::size_t most_files = 0;
  bool recalls_at_random = false;  // For tests.
  // Gives a new board's file, which is in the store. Throws Error.
  std::function<base::SharedFd()> make_file{};
};

// What a receiver that wants a seat has already.
struct BoardWish {
  std::uint64_t board = 0;
  std::uint64_t known_lanes = 0;  // A bit for each seat.
};

// The boards of all busy channels, each known by its channel's queue.
//
// Holds are counted late, and that is safe because of one rule: a peer's boards are audited after its
// requests have been read, and before they are handled or it is dropped. So a hold goes only once all that
// its peer had sent and taken by then has holds too.
//
// A board lasts only while nothing unusual happens. A *recall* puts its values in the channel's queue and its
// clients back on the socket, and waits for none of them.
class Boards {
 public:
  explicit Boards(Board::Parts parts) : parts_(parts) {}

  void set_options(LaneOptions options) { options_ = std::move(options); }
  [[nodiscard]] const LaneOptions& options() const { return options_; }

  // Makes the board if need be, and returns its number. Throws Error.
  std::uint64_t open_lane(PeerId peer, const BoardsChannel& channel, base::SharedFd file);
  // Sends a receiver what it lacks of the board, if there is one and it has room.
  void seat_receiver(PeerId peer, const Queue& queue, BoardWish wish);
  // Does nothing unless the peer has a seat at the board of this number.
  void note_quiet(HandleKey key, const Queue& queue, std::uint64_t board);
  // For a handle that is new, has gone, or has asked for room.
  void note_not_quiet(HandleKey key, const Queue& queue);
  [[nodiscard]] bool has_seat(PeerId peer, const Queue& queue) const;

  void audit(PeerId peer);
  // For listings. It delivers nothing.
  void audit_all();
  // How many values are on its board.
  std::size_t count(const Queue& queue);
  // Moves values to the queue until that has so many.
  void pull(const Queue& queue, std::uint64_t depth = Queue::unlimited);
  // Call it after any change to a queue or to those who wait at it.
  void serve(const Queue& queue);
  void recall(const Queue& queue);
  void recall_all();

  // Recalls the boards that have been idle for a while, so that their memory goes.
  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;
  [[nodiscard]] bool has_unpublished() const { return !unpublished_.empty(); }
  // Call it right after each commit.
  void publish();

  // Null if the channel has none.
  [[nodiscard]] const Board* find(const Queue& queue) const;

  void save(Recorder& recorder) const;
  // False if the store has lost the board's file. Call recall_all() once changes are recorded again.
  bool restore(Restorer& restorer, const records::Board& saved, const BoardsChannel& channel);

 private:
  struct Entry {
    std::unique_ptr<Board> board;
    std::optional<std::uint64_t> sent_by_last_look{};
  };

  using Blocked = std::map<Board*, PeerId>;  // With the sender of the value that each waits at.

  // Also notes that the board may have to be published.
  Board* touch(const Queue& queue);
  [[nodiscard]] bool may_sit(PeerId peer, const Board* board) const;
  void seat(PeerId peer, Board& board);
  void catch_up(std::vector<Board*> boards);
  [[nodiscard]] Board& cause_of(const Blocked& blocked) const;
  // A file counts for as long as it is open, and an event that a client never reads can keep it so.
  [[nodiscard]] base::SharedFd counted(base::SharedFd file) const;
  void serve(Board& board);
  void recall_troubled();

  Board::Parts parts_;
  LaneOptions options_;
  std::map<const Queue*, Entry> boards_;
  std::map<PeerId, std::vector<Board*>> seats_;
  std::set<const Queue*> unpublished_;
  std::set<const Queue*> troubled_;
  std::vector<std::pair<PeerId, SeatAtBoard>> lost_seats_;
  std::shared_ptr<std::size_t> files_ = std::make_shared<std::size_t>(0);
  Time next_look_{};
  std::minstd_rand random_{static_cast<std::uint32_t>(proto::random_word())};
};

}  // namespace tensorbus::core
