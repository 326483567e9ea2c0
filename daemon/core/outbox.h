#pragma once

#include <algorithm>
#include <chrono>
#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <tensorbus/error.h>

#include "base/fd.h"
#include "proto/envelope.h"
#include "proto/ids.h"
#include "proto/layout.h"
#include "proto/limits.h"
#include "proto/segment_file.h"

// The core decides and the server does the I/O. Everything in this namespace is single-threaded, and never
// blocks, reads a clock or touches a socket. It refuses a request by throwing Error, and ends a connection
// by throwing ProtocolError.
namespace tensorbus::core {

using proto::DeviceId;
using proto::HandleId;
using proto::SegmentId;
using PeerId = std::uint64_t;
using Time = std::chrono::steady_clock::time_point;

inline std::optional<Time> earliest(std::initializer_list<std::optional<Time>> deadlines) {
  return std::min(deadlines, [](auto left, auto right) { return left && (!right || left < right); });
}

// A request that is owed one answer.
struct Call {
  PeerId peer = 0;
  proto::RequestId request = 0;

  auto operator<=>(const Call&) const = default;
};

// What a client needs to map a segment.
struct SegmentFile {
  base::SharedFd descriptor;
  std::uint64_t bytes = 0;
  proto::SegmentState state = proto::SegmentState::writable;
  DeviceId device = proto::host;
  std::string ipc_handle{};  // A borrowed block has this in place of a descriptor.
};

struct Bundle;
using SharedBundle = std::shared_ptr<const Bundle>;

struct Delivery {
  std::span<const SharedBundle> bundles;
  std::uint64_t number = 0;  // A version, or a count of dropped values.
  HandleId source = 0;       // Where the bundles go back to if they never leave. 0 for a name or a ticket.
  std::optional<std::string_view> tag{};
  std::uint32_t attempt = 0;  // Of a leased value.
};

struct SeatAtBoard {
  std::uint64_t serial = 0;  // Of the channel.
  std::uint64_t board = 0;
  std::uint8_t number = 0;
  std::uint64_t capacity = 0;
};

struct Restorer;

// What the core reports. An implementation must not call back into the core, and must act on none of it
// before the journal has the changes that led to it.
class Outbox {
 public:
  virtual ~Outbox() = default;

  virtual void answer(Call call, std::uint64_t number) = 0;
  virtual void deliver(Call call, const Delivery& delivery) = 0;
  virtual void refuse(Call call, const Error& reason) = 0;
  // The value lies on these GPUs, and the peer has not said that it sees them.
  virtual void refuse_unseen(Call call, std::span<const DeviceId> devices) = 0;

  virtual void raise_credit(PeerId peer, HandleId handle, std::uint64_t limit) = 0;
  virtual void lower_credit(PeerId peer, HandleId handle, std::uint64_t limit) = 0;
  virtual void refuse_send(PeerId peer, HandleId handle, const Error& reason) = 0;
  virtual void readable(PeerId peer, HandleId handle) = 0;
  virtual void cancelled(PeerId worker, proto::CallKey call) = 0;
  virtual void caller_gone(PeerId worker, std::uint64_t inbox) = 0;
  // For the log: a leased value has had its last attempt.
  virtual void report_failed_job(std::string_view what) = 0;
  // For the log.
  virtual void report_eviction(std::string_view what) = 0;

  virtual void share_board(PeerId peer, SeatAtBoard its_seat, const base::SharedFd& file) = 0;
  virtual void share_lane(PeerId peer, SeatAtBoard senders_seat, const base::SharedFd& file) = 0;
  virtual void board_gone(PeerId peer, SeatAtBoard board) = 0;
  // For the log: some process has written to a board what it must not.
  virtual void report_damage(std::string_view what) = 0;

  virtual void share_segment(PeerId peer, SegmentId segment, const SegmentFile& file) = 0;
  virtual void segment_gone(PeerId peer, SegmentId segment) = 0;
  virtual void owner_gone(PeerId peer, SegmentId segment) = 0;
  virtual void punched(PeerId peer, SegmentId segment, proto::Extent pages) = 0;
  virtual void freed(PeerId owner, const proto::StorageSpec& storage) = 0;
  virtual void returned(PeerId lender, proto::StorageId storage) = 0;
  virtual void ask_to_trim(PeerId owner, std::chrono::milliseconds period) = 0;

  // Gives these bytes back to the system.
  virtual void punch(const base::SharedFd& file, std::uint64_t offset, std::uint64_t bytes) = 0;
};

}  // namespace tensorbus::core
