#pragma once

#include <cstddef>
#include <cstdint>

#include <tensorbus/limits.h>

// docs/reference/guarantees.md states these for users.
namespace tensorbus::proto {

inline constexpr std::uint32_t protocol_version = 1;
// The feature bits that both sides must have. Each refuses a peer that lacks one.
inline constexpr std::uint64_t required_features = 0b111;

constexpr bool has_required_features(std::uint64_t bits) {
  return (bits & required_features) == required_features;
}

inline constexpr std::size_t max_rank = 64;
inline constexpr std::size_t max_name_bytes = 1024;
inline constexpr std::size_t max_path_bytes = 4096;
inline constexpr std::size_t max_label_bytes = 64;
inline constexpr std::size_t max_frame_bytes = max_value_bytes + (std::size_t{4} << 20);
// A batch takes no more values once it is this large, so that it always fits a frame.
inline constexpr std::size_t most_batch_bytes = 1 << 20;
inline constexpr std::size_t max_devices = 1024;
inline constexpr std::size_t ipc_handle_bytes = 64;

// For each connection.
inline constexpr std::size_t max_waiting_calls = 4096;
inline constexpr std::size_t max_handles = std::size_t{1} << 16;
inline constexpr std::size_t max_tickets = std::size_t{1} << 18;
inline constexpr std::size_t max_held_storages = std::size_t{1} << 24;
inline constexpr std::uint64_t default_client_memory_bytes = std::uint64_t{1} << 30;

inline constexpr std::uint64_t default_channel_capacity = 64;
// A stream fails once its caller has left so much untaken, or an eighth of the quota if that is less.
inline constexpr std::uint64_t max_backlog_bytes = 256 << 20;
// How many of the channels that have ended and gone can still be rejoined.
inline constexpr std::size_t max_remembered_ends = 4096;
// Of how many evicted names the tag and the cache are remembered.
inline constexpr std::size_t max_remembered_evictions = 4096;
// The most values that one handle may send before it hears from the broker again.
inline constexpr std::uint64_t max_send_window = 256;
// A publisher may have no receiver to hold it back, and Linux tends to wake the broker on the core of whoever
// wrote to it. There the broker, and so every client, waits until that publisher runs out of credit.
inline constexpr std::uint64_t max_publish_window = 16;

// The unit in which quota is reserved, and the size of a huge page.
inline constexpr std::uint64_t piece_bytes = std::uint64_t{2} << 20;
inline constexpr std::uint64_t storage_alignment = 64;
inline constexpr std::uint64_t max_quota_bytes = std::uint64_t{1} << 46;
inline constexpr std::uint64_t max_segment_bytes = max_quota_bytes;

constexpr std::uint64_t round_down(std::uint64_t number, std::uint64_t unit) { return number / unit * unit; }
constexpr std::uint64_t round_up(std::uint64_t number, std::uint64_t unit) {
  return round_down(number + unit - 1, unit);
}

// A run of a segment's pieces.
struct Pieces {
  std::uint64_t first = 0;
  std::uint64_t count = 0;

  // The pieces that these bytes touch.
  static constexpr Pieces covering(std::uint64_t offset, std::uint64_t bytes) {
    const std::uint64_t first = offset / piece_bytes;
    return {first, round_up(offset + bytes, piece_bytes) / piece_bytes - first};
  }

  [[nodiscard]] constexpr std::uint64_t end() const { return first + count; }
  [[nodiscard]] constexpr std::uint64_t offset() const { return first * piece_bytes; }
  [[nodiscard]] constexpr std::uint64_t bytes() const { return count * piece_bytes; }
};

}  // namespace tensorbus::proto
