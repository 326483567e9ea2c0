#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "proto/ids.h"

// The shared memory through which a busy channel's values pass without waking the broker.
// docs/internals/protocol.md has the rules, and tests/spin/board.pml checks them. Any process with a seat can
// write anything to a board, so no reader trusts what it finds there.
namespace tensorbus::proto {

inline constexpr std::uint64_t board_slots = 2048;
inline constexpr std::size_t board_seats = 64;
inline constexpr std::size_t lane_bytes = 256 << 10;
inline constexpr std::size_t lane_line_bytes = 64;
inline constexpr std::size_t max_lane_entry_bytes = lane_bytes / 8;

using SeatNumber = std::uint8_t;

// Values are numbered in the order of their sending. Value n has slot n % board_slots, in lap n /
// board_slots.
//
//   free --sender--> ready --receiver--> taken  --broker--> free, in the next lap
//     |                `------broker---> pulled --broker--> free, in the next lap
//     `----broker--> closed
//
// Each step to the right of `free` or `ready` is one compare-and-swap.
struct alignas(8) Slot {
  enum State : std::uint8_t { free, ready, pulled, closed, taken_by_first_seat };

  static constexpr std::uint32_t lap_of(std::uint64_t number) {
    return static_cast<std::uint32_t>(number / board_slots);
  }
  static constexpr Slot free_for(std::uint64_t number) { return {lap_of(number)}; }

  [[nodiscard]] constexpr Slot with(std::uint8_t new_state) const { return {lap, line, sender, new_state}; }
  [[nodiscard]] constexpr Slot taken_by(SeatNumber seat) const {
    return with(static_cast<std::uint8_t>(taken_by_first_seat + seat));
  }
  [[nodiscard]] constexpr bool is_taken() const { return state >= taken_by_first_seat; }
  [[nodiscard]] constexpr SeatNumber taker() const {
    return static_cast<SeatNumber>(state - taken_by_first_seat);
  }
  bool operator==(const Slot&) const = default;

  std::uint32_t lap = 0;
  std::uint16_t line = 0;  // Where the entry starts in its sender's lane.
  SeatNumber sender = 0;
  std::uint8_t state = free;
};

// What the broker tells the seats. It never reads this back.
struct alignas(8) BoardStatus {
  enum Flag : std::uint8_t {
    pulling = 1,        // `queued` may be too low.
    broker_waits = 2,   // A receiver waits at the broker, which must be told of each value.
    socket_in_use = 4,  // A value may be in some client's socket.
    recalled = 8,       // For good.
  };

  [[nodiscard]] constexpr bool has(Flag flag) const { return (flags & flag) != 0; }
  bool operator==(const BoardStatus&) const = default;

  std::uint32_t queued = 0;  // The values in the broker's queue, which come before those in the slots.
  std::uint32_t flags = 0;
};

// A futex between processes. One who changes what a sleeper waits for rings afterwards.
class alignas(64) Bell {
 public:
  static constexpr std::uint32_t everyone = std::numeric_limits<int>::max();

  // It makes no system call unless somebody sleeps.
  void ring(std::uint32_t most_woken) {
    if (has_sleepers()) ring_anyway(most_woken);
  }
  // It also ends the waits that have only got as far as rings().
  void ring_anyway(std::uint32_t most_woken = everyone);
  [[nodiscard]] bool has_sleepers() const { return sleepers_ != 0; }
  [[nodiscard]] std::uint32_t rings() const { return rings_; }

  // Sleeps unless `has_changed()`, or it has rung since rings() gave `seen`. Returns whether a signal handler
  // ended the sleep.
  template <typename Condition>
  bool sleep(std::uint32_t seen, std::chrono::steady_clock::time_point deadline,
             const Condition& has_changed) {
    ++sleepers_;
    const bool signalled = !has_changed() && wait(seen, deadline);
    --sleepers_;
    return signalled;
  }

 private:
  bool wait(std::uint32_t seen, std::chrono::steady_clock::time_point deadline);

  std::atomic<std::uint32_t> rings_;
  std::atomic<std::uint32_t> sleepers_;
};

// It starts as zeros.
struct Board {
  std::atomic<Slot>& slot(std::uint64_t number) { return slots[number % board_slots]; }

  std::atomic<BoardStatus> status;
  // A seat has put values back, and the broker has yet to read that. It then recalls the board.
  std::atomic<std::uint32_t> has_returns;
  Bell arrivals;
  Bell room;
  std::array<std::atomic<Slot>, board_slots> slots;
};
static_assert(std::atomic<Slot>::is_always_lock_free && std::atomic<BoardStatus>::is_always_lock_free);

// A private copy of a bundle.
struct LaneEntry {
  std::string storages;
  std::string nodes;
  std::string metadata;
};

// The same parts, where they lie.
struct EntryParts {
  std::string_view storages;
  std::string_view nodes;
  std::string_view metadata{};
};

// The entries of one seat, which alone can write them: each a header, and a bundle's three parts.
struct Lane {
  static std::size_t lines_for(EntryParts parts);
  void write(std::uint16_t line, std::uint64_t number, EntryParts parts);
  // False unless the entry of this number starts there. The copy is whole if its slot has not been freed
  // since.
  [[nodiscard]] bool read(std::uint16_t line, std::uint64_t number, LaneEntry& copy) const;

  std::array<char, lane_bytes> bytes;
};

// The broker alone can decide about a GPU's storages and the size of a meta one. And it could not tell
// whether a storage with no segment is new, or was taken from a board that it has yet to audit.
inline bool may_take_lane(const StorageSpec& storage) {
  return storage.kind == StorageKind::cpu && storage.segment != no_segment;
}

// These throw Error.
base::Fd create_board_file();
base::Fd create_lane_file();
// From now on, only the mappings that exist can write it.
void seal_lane_file(const base::Fd& file);
void check_lane_file(const base::Fd& file);

}  // namespace tensorbus::proto
