#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "daemon/core/outbox.h"

// What the core writes down for the next broker. daemon/journal/records.proto says what each field means, and
// gives it its bytes.
namespace tensorbus::core::records {

// A field that is 0 has not changed.
struct Counters {
  std::uint64_t broker_id = 0;
  std::uint64_t crashes = 0;
  std::uint64_t last_version = 0;
  SegmentId last_segment = 0;
  PeerId last_peer = 0;
  std::uint64_t last_serial = 0;
  std::uint64_t last_pipe = 0;
};

struct Peer {
  PeerId id = 0;
  std::string description{};
  std::string label{};
  std::uint32_t pid = 0;
  std::uint32_t user = 0;
};

struct Sight {
  PeerId peer = 0;
  DeviceId device{};
};

struct SeatedPeer {
  PeerId peer = 0;
};

struct Segment {
  SegmentId id = 0;
  std::string file{};
  std::uint64_t bytes = 0;
  std::uint32_t state = 0;
  PeerId owner = 0;
  PeerId payer = 0;
  DeviceId device = proto::host;
  std::uint64_t device_quota = 0;
  std::string ipc_handle{};
  bool is_reserved = false;
};

struct Pages {
  SegmentId segment = 0;
  proto::Extent run{};
  bool are_reserved = false;
};

struct Mapper {
  SegmentId segment = 0;
  PeerId peer = 0;
  bool is_informed = false;
  bool pins = false;
};

struct Hold {
  PeerId peer = 0;
  proto::StorageSpec storage{};
  std::uint64_t count = 0;
};

struct Meta {
  proto::StorageSpec storage{};
  std::optional<proto::StorageSpec> binding{};
  bool is_gone = false;
};

struct Bundle {
  std::uint64_t number = 0;
  std::string storages{};
  std::string nodes{};
  std::string metadata{};
  std::uint32_t failed_attempts = 0;
};

struct Name {
  std::string name{};
  std::uint64_t version = 0;
  std::uint64_t bundle = 0;
  bool readonly = false;
  std::optional<std::string> tag{};
  PeerId payer = 0;
  Call maker{};
  bool evictable = false;
  std::string cache{};
  Time last_used{};
};

struct Route {
  std::uint64_t number = 0;
  std::string name{};
  std::uint32_t kind = 0;
  std::uint64_t serial = 0;
  std::uint32_t state = 0;
  bool is_listed = false;
  std::uint64_t queue = 0;
  PeerId finisher = 0;
  bool has_untold_loss = false;
  bool had_damaged_board = false;
  std::pair<PeerId, HandleId> owner{};
  std::uint64_t service = 0;
};

struct Board {
  struct Seat {
    PeerId peer = 0;
    std::string lane{};
  };
  std::uint64_t number = 0;
  std::uint64_t route = 0;
  std::string file{};
  std::uint64_t first = 0;
  bool is_damaged = false;
  std::vector<Seat> seats{};
};

struct Tally {
  std::uint64_t route = 0;
  std::uint64_t sent = 0;
  std::uint64_t dropped = 0;
};

struct Queue {
  std::uint64_t number = 0;
  std::uint64_t capacity = 0;
  bool drops_oldest = false;
  std::uint64_t dropped = 0;
};

struct Move {
  // The numbers are part of the journal.
  enum Kind : std::uint8_t { push_back, push_front, take, drop, clear, erase };
  std::uint64_t queue = 0;
  Kind kind = push_back;
  std::uint64_t bundle = 0;
  PeerId payer = 0;
  std::uint64_t place = 0;
};

struct Handle {
  PeerId peer = 0;
  HandleId id = 0;
  std::uint64_t route = 0;
  std::uint64_t queue = 0;
  std::uint64_t sent = 0;
  std::uint64_t limit = 0;
  std::uint64_t highest_limit = 0;
  bool watched = false;
  std::uint64_t inbox = 0;
  bool has_received = false;
};

struct Lease {
  Call receive{};
  HandleId handle = 0;
  std::uint64_t bundle = 0;
  PeerId payer = 0;
  std::uint32_t most_attempts = 0;
};

struct TakenRequest {
  std::uint64_t route = 0;
  proto::CallKey call{};
  PeerId worker = 0;
  bool is_cancelled = false;
};

struct End {
  std::string name{};
  std::uint64_t serial = 0;
  std::uint32_t state = 0;
};

struct Ticket {
  proto::TicketToken token{};
  std::uint64_t uses = 0;
  std::uint64_t bundle = 0;
  PeerId issuer = 0;
  std::optional<std::uint64_t> linger_ms{};
  Time deadline = Time::max();
  std::uint64_t pipe = 0;
  bool lasts_while_held = false;
};

struct SpentTicket {
  proto::TicketToken token{};
  std::uint64_t order = 0;
  bool was_in_a_pipe = false;
  std::string storages{};
  std::string nodes{};
};

struct GraceHold {
  PeerId peer = 0;
  std::string description{};
  std::string storages{};
  Time deadline{};
};

struct GoneSegment {
  SegmentId id = 0;
};

struct GoneBoard {
  std::uint64_t number = 0;
};

struct GonePeer {
  PeerId id = 0;
};

using Record = std::variant<Counters, Peer, Sight, SeatedPeer, Segment, Pages, Mapper, Hold, Meta, Bundle,
                            Name, Route, Board, Tally, Queue, Move, Handle, Lease, TakenRequest, End, Ticket,
                            SpentTicket, GraceHold, GoneSegment, GoneBoard, GonePeer>;

}  // namespace tensorbus::core::records
