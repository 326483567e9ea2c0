#pragma once

#include <array>
#include <deque>
#include <optional>

#include "base/shared_pages.h"
#include "proto/board.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// This process's place at one board: its mappings, and how far it has got in the slots. It never waits and
// touches no socket. The connection's lock guards it, but for what a Sight reads.
class Seat {
 public:
  // What one look at the board found.
  struct Sight {
    enum class Finding : std::uint8_t {
      go,              // There is a value, or room for one.
      wait,            // The channel is empty, or full.
      wait_or_ask,     // The same, unless the broker knows better. It acts by itself, in time.
      wait_for_audit,  // The same, but the broker may need a nudge.
      ask_the_broker,
    };

    // It needs no lock.
    [[nodiscard]] bool has_changed() const {
      return board->slot(number).load() != slot || board->status.load() != status;
    }

    proto::Board* board;
    std::uint64_t number;  // Of the value whose slot decided it.
    proto::Slot slot;
    proto::BoardStatus status;
    Finding finding = Finding::ask_the_broker;
  };

  // Throws Error.
  Seat(const wire::Seat& place, const base::Fd& board_file);

  [[nodiscard]] std::uint64_t board_number() const { return board_number_; }
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }
  [[nodiscard]] proto::Board& board() const { return pages_.as<proto::Board>(); }

  // ---- Receiving ----

  // If it cannot be mapped, that sender's values come through the broker.
  void add_senders_lane(std::uint32_t sender, const base::Fd& file);
  [[nodiscard]] std::uint64_t known_lanes() const { return known_lanes_; }
  Sight look_for_value();
  // These two are for a sight that says `go`. The copy counts only if take() then succeeds.
  bool copy_value(const Sight& sight, proto::LaneEntry& copy) const;
  bool take(const Sight& sight);
  // Call it after the last take() of a receive.
  void wake_others();

  // ---- Sending ----

  void set_own_lane(base::SharedPages lane) { own_lane_ = std::move(lane); }
  [[nodiscard]] bool has_own_lane() const { return own_lane_.has_value(); }
  Sight look_for_room(std::size_t lines);
  // For a sight that says `go`. False if another sender or a recall came first.
  bool commit(proto::EntryParts parts);
  // Wakes receivers for so many commits. Returns whether one waits at the broker, which must then be told.
  [[nodiscard]] bool announce(std::uint32_t values) const;
  // Whether the broker should audit after the last commit.
  bool must_nudge();

  void after_fork_in_child();

 private:
  struct OwnEntry {
    std::uint64_t number;
    std::uint64_t first_line;  // Counted over all laps of the lane.
  };

  // Moves the number past the slots that are in none of the states up to `last`. A board that has been
  // overwritten may have no such slot, and then it gives a closed one.
  proto::Slot skip_to(proto::Slot::State last, std::uint64_t& number) const;
  [[nodiscard]] std::uint64_t start_for(std::size_t lines) const;
  // The value whose slot the broker must free before there is room for the next one. Nothing if there is
  // room.
  std::optional<std::uint64_t> value_in_the_way(proto::Slot next_slot, std::size_t lines);

  std::uint64_t board_number_;
  std::uint64_t capacity_;
  proto::SeatNumber number_;
  base::SharedPages pages_;

  std::array<std::optional<base::SharedPages>, proto::board_seats> lanes_;
  std::uint64_t known_lanes_ = 0;
  std::uint64_t next_to_take_ = 0;

  std::optional<base::SharedPages> own_lane_;
  std::deque<OwnEntry> own_entries_;  // Those that the broker may still read.
  std::uint64_t next_line_ = 0;
  std::uint64_t next_to_send_ = 0;
  std::uint64_t nudged_at_line_ = 0;
};

}  // namespace tensorbus::detail
