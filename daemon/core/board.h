#pragma once

#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "base/shared_pages.h"
#include "daemon/core/queue.h"
#include "proto/board.h"

namespace tensorbus::core {

// What a board needs of its channel, which outlives it.
struct BoardsChannel {
  Queue& queue;
  std::uint64_t route;  // The journal's name for the channel.
  std::uint64_t serial;
  std::function<std::size_t()> count_handles;
  // An answer must wait until its sender is known to have the request, which may be on another board.
  std::function<bool(PeerId sender, std::string_view metadata)> may_admit;
  std::function<void(PeerId taker, std::string_view metadata)> on_taken;
  std::function<void(std::uint64_t values_sent, bool is_damaged)> on_recall;
};

// The broker's side of one channel's board. It reads the slots in order, late, and does for each what Send
// and Receive would have done.
//
// A value is *admitted* once its storages have holds, and *retired* once it is with its taker or in the
// channel's queue. Whatever the slots say, every call here ends soon and changes only what that channel's
// values could have.
class Board {
 public:
  struct Parts {
    Storages& storages;
    Accounts& accounts;
    Outbox& outbox;
    Recorder& recorder;
  };
  struct Audit {
    bool has_news = false;
    // The sender of the next value, if that needs something which the sender is not known to have.
    std::optional<PeerId> waits_for{};
  };

  // `number` is the journal's name for the board, and for its queue of admitted values. Throws Error.
  Board(std::uint64_t number, BoardsChannel channel, const base::SharedFd& file, Parts parts);

  [[nodiscard]] std::optional<proto::SeatNumber> seat_of(PeerId peer) const;
  [[nodiscard]] bool has_free_seat() const { return state_.seats.size() < proto::board_seats; }
  [[nodiscard]] bool has_lane_of(PeerId peer) const;
  [[nodiscard]] std::vector<PeerId> peers() const;
  // Gives the peer a seat unless it has one, and tells it which.
  void seat(PeerId peer);
  // For a peer with a seat. Throws Error.
  void add_lane(PeerId peer, base::SharedFd file);
  // Sends the lanes whose seats have no bit in `known`.
  void share_lanes(PeerId peer, std::uint64_t known);
  // A quiet handle sends nothing by the socket before it has asked for room.
  void set_quiet(HandleKey key, bool is_quiet);

  Audit audit();
  // Passes over the value that the audit waits at.
  void skip();
  // Moves the oldest admitted value to the channel's queue. False if receivers have taken all.
  bool pull();
  // Call it before the audit that looks for a waiting receiver's value. Senders report all later ones.
  void announce_waiter() { raise(proto::BoardStatus::broker_waits); }
  [[nodiscard]] bool has_announced_waiter() const {
    return state_.status.has(proto::BoardStatus::broker_waits);
  }
  // Stops all sending, unless there is a value that has not been admitted. Then it returns false.
  bool close();
  // For a board that has been closed and emptied.
  void end();
  // Frees the retired slots, and brings the status up to date. The journal must have all changes, since a
  // successor can undo neither.
  void publish();

  [[nodiscard]] std::uint64_t number() const { return state_.admitted.number(); }
  [[nodiscard]] Queue& queue() const { return channel_.queue; }
  [[nodiscard]] const Queue& admitted() const { return state_.admitted; }
  [[nodiscard]] std::uint64_t values_sent() const { return state_.first + state_.admitted.values().size(); }
  // It is damaged, its laps are running out, or a sender has used up its share of the broker's memory.
  [[nodiscard]] bool must_end() const;

  void save(Recorder& recorder) const;
  // Throws Error or ProtocolError.
  void restore(Restorer& restorer, const records::Board& saved);

 private:
  struct Seat {
    PeerId peer;
    SharedLimit queued;
    base::SharedFd lane_file{};
    std::optional<base::SharedPages> lane{};
  };
  enum class Admission : std::uint8_t { done, no_value, blocked };

  [[nodiscard]] proto::Board& shared() const { return state_.pages.as<proto::Board>(); }
  Admission admit_next();
  // Throws ProtocolError.
  Admission admit(proto::Slot slot);
  // False if the oldest admitted value is still ready.
  bool retire_oldest();
  void retire_oldest(proto::Slot slot);
  [[nodiscard]] const Seat* taker_of(proto::Slot slot, std::uint64_t number) const;
  void raise(proto::BoardStatus::Flag flag);
  void record(Recorder& recorder) const;

  struct State {
    base::SharedFd file;
    base::SharedPages pages;
    Queue admitted;
    std::vector<Seat> seats{};
    std::uint64_t first = 0;  // The oldest value that has not been retired.
    bool is_damaged = false;
    std::uint64_t freed = 0;  // The oldest value whose slot has not been freed.
    std::optional<std::uint64_t> blocked_at{};
    PeerId blocked_sender = 0;
    std::set<HandleKey> quiet{};
    proto::BoardStatus status{};
  };

  BoardsChannel channel_;
  Parts parts_;
  State state_;
  proto::LaneEntry entry_;  // Its memory is reused.
};

}  // namespace tensorbus::core
