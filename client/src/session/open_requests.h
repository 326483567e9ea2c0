#pragma once

#include <deque>
#include <map>
#include <set>

#include "client/src/lanes/board_users.h"
#include "proto/envelope.h"

namespace tensorbus::detail {

// The requests that this process's workers have taken, and the way of their answers. The broker must get one
// last answer for each, even if it is cancelled, and none after that.
class OpenRequests {
 public:
  using Kind = proto::Envelope::Kind;

  OpenRequests(Memory& memory, Handles& handles, BoardUsers& board_users)
      : link_(memory.link), memory_(memory), handles_(handles), board_users_(board_users) {}

  void add(const Handle& worker, const proto::Envelope& request) REQUIRES(connection_lock);
  // For one that goes back to its queue. False if it is not open.
  bool remove(proto::CallKey call) REQUIRES(connection_lock) { return open_.erase(call) > 0; }
  [[nodiscard]] bool is_wanted(proto::CallKey call) const REQUIRES(connection_lock);

  // For a request that is wanted. A last answer goes by a lane if there is one.
  void answer(Handle& worker, proto::CallKey call, Kind kind, wire::Bundle& bundle,
              std::span<const SharedStorage> storages) REQUIRES(connection_lock);
  // A last answer with no value. They neither wait nor fail, and the first does nothing unless the call is
  // open.
  void end(proto::CallKey call, Kind kind, std::string_view text = {}) REQUIRES(connection_lock);
  void end_all_of(const Handle& worker, Kind kind, std::string_view text) REQUIRES(connection_lock);

  void on_cancelled(proto::CallKey call) REQUIRES(connection_lock);
  void on_caller_gone(std::uint64_t inbox) REQUIRES(connection_lock);
  void after_fork_in_child() REQUIRES(connection_lock);

 private:
  struct Open {
    proto::HandleId worker;
    Clock::time_point made;
    bool is_cancelled;
  };

  // Ends the request if this is its last answer.
  std::string seal(proto::CallKey call, Kind kind, std::string_view text) REQUIRES(connection_lock);
  // Null until the broker has opened it, and if there are no lanes.
  SharedHandle answerer_for(std::uint64_t inbox, const std::string& service) REQUIRES(connection_lock);
  bool send_by_lane(Handle& answerer, const wire::Bundle& bundle, std::span<const SharedStorage> storages)
      REQUIRES(connection_lock);

  Link& link_;
  Memory& memory_;
  Handles& handles_;
  BoardUsers& board_users_;
  std::map<proto::CallKey, Open> open_;
  std::map<std::uint64_t, SharedHandle> answerers_;  // By inbox.
  // A cancellation can overtake the thread that takes its request up. It can also cross the answer, so only
  // the latest are kept.
  std::set<proto::CallKey> early_cancellations_;
  std::deque<proto::CallKey> their_order_;
};

}  // namespace tensorbus::detail
