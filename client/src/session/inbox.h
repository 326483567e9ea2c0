#pragma once

#include <deque>
#include <map>

#include <tensorbus/value.h>

#include "client/src/lanes/board_users.h"
#include "proto/backlog.h"
#include "proto/envelope.h"

namespace tensorbus::detail {

// The answers to one caller's calls.
//
// A lone call takes its answer from the board. Otherwise one Receive is out for all of them, and whoever
// reads its reply sorts the answers by call. So no call depends on another's thread.
class Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  struct Answer {
    proto::Envelope::Kind kind;
    std::string text;
    Value value;
  };

  Inbox(Memory& memory, BoardUsers& board_users, SharedHandle handle)
      : link_(memory.link), memory_(memory), board_users_(board_users), handle_(std::move(handle)) {}

  // Call it before the request is sent.
  proto::CallKey begin_call() REQUIRES(connection_lock);
  // What has come for it, or may yet come, is dropped.
  void end_call(proto::CallKey call) REQUIRES(connection_lock);
  // Nothing if the wait ends first, or if this thread parks its calls. Throws Error.
  std::optional<Answer> await(proto::CallKey call, Wait& wait) REQUIRES(connection_lock);

  [[nodiscard]] std::size_t open_calls() const { return calls_.size(); }

  // It is told of a stream that has been cut off here, as the broker would have.
  std::function<void(proto::CallKey)> on_overrun;

 private:
  struct OpenCall {
    std::deque<wire::Bundle> arrived{};
    proto::Backlog backlog{};
    std::optional<Error> failure{};  // It comes after what has arrived.
    std::function<void()> wake{};

    [[nodiscard]] bool has_news() const { return !arrived.empty() || failure; }
  };

  // Throws closed unless the call is open.
  OpenCall& at(proto::CallKey call) REQUIRES(connection_lock);
  void park(OpenCall& call, const ParkedCall& parked) REQUIRES(connection_lock);
  Answer take_arrived(OpenCall& call) REQUIRES(connection_lock);
  // False if the call has to go by the socket.
  bool await_at_board(proto::CallKey call, Wait& wait, std::optional<Answer>& answer)
      REQUIRES(connection_lock);
  void leave_board() REQUIRES(connection_lock);
  void fetch() REQUIRES(connection_lock);
  // For parked calls. Answers that came while their loop is busy would only cost the broker a turn each.
  void fetch_soon() REQUIRES(connection_lock);
  void on_fetched(wire::Reply& reply) REQUIRES(connection_lock);
  void sort_in(wire::Bundle& bundle) REQUIRES(connection_lock);
  void drop(wire::Bundle& bundle) REQUIRES(connection_lock);
  void wake(OpenCall& call) REQUIRES(connection_lock);

  Link& link_;
  Memory& memory_;
  BoardUsers& board_users_;
  const SharedHandle handle_;
  std::uint64_t last_number_ = 0;
  std::map<proto::CallKey, OpenCall> calls_;
  std::size_t parked_calls_ = 0;
  bool is_fetching_ = false;
  bool fetches_soon_ = false;
  Wait* wait_at_board_ = nullptr;
};

}  // namespace tensorbus::detail
