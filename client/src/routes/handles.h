#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/src/link/event_flag.h"
#include "client/src/link/notifier.h"
#include "proto/ids.h"

namespace tensorbus::detail {

class BoardUser;

// This process's side of one handle to a route. The connection's lock guards what can change.
struct Handle {
  enum class State : std::uint8_t {
    opening,               // The broker has yet to answer.
    closed_while_opening,  // The same, and its Bus has been closed meanwhile.
    open,
    // Its user has closed it. The broker hears of that once no call is in flight, because a value that such a
    // call brings must still go back to its queue by this handle.
    closing,
    closed,
  };

  enum class Ending : std::uint8_t { clean, abrupt };
  // For `gave_up_credit_at`: an AwaitRoom is on its way, and the credit has not been given up since.
  static constexpr std::uint64_t asking_again = UINT64_MAX;

  [[nodiscard]] bool is_closed() const { return state != State::opening && state != State::open; }
  [[nodiscard]] bool is_at_broker() const { return state == State::open || state == State::closing; }
  [[nodiscard]] bool has_credit() const { return gave_up_credit_at == 0 && sent < limit; }
  // Values may be on their way back to the queue, and would come before those on a board.
  [[nodiscard]] bool has_unconfirmed_returns() const { return confirmed_returns < returns; }

  const proto::HandleId id;
  const wire::Open::Role role;
  const std::string name;
  const void* const opener;  // Tells its Bus from the others of this connection.

  State state = State::opening;
  std::size_t calls_in_flight = 1;
  std::uint64_t capacity = 0;
  std::uint64_t serial = 0;
  std::uint64_t sent = 0;
  std::uint64_t limit = 0;
  std::uint64_t dropped = 0;
  std::optional<Error> late_refusal{};
  std::optional<EventFlag> readable{};  // Once it is watched.
  bool is_owner = false;
  Ending ending = Ending::clean;
  std::function<void(const Handle&)> last_words{};  // They go just ahead of its close.

  std::shared_ptr<BoardUser> board_user{};  // From its first use, until it is closed.
  std::uint64_t gave_up_credit_at = 0;      // The number of a board.
  std::size_t waits_for_room = 0;           // At the broker.
  // The broker has given it room that the board may not show, and its next send is not to ask again.
  bool must_use_credit = false;
  bool is_in_a_burst = false;  // An event loop has many calls open on it, and is making one more.
  std::uint64_t returns = 0;
  std::uint64_t confirmed_returns = 0;
};

using SharedHandle = std::shared_ptr<Handle>;

// The handles of one connection. It touches no socket and reads no clock. An id that it does not have is
// passed over, since an event may cross a close.
class Handles {
 public:
  explicit Handles(Notifier& broker) : broker_(broker) {}

  // Gives the request its handle. One of the next two must follow.
  SharedHandle begin_open(wire::Open& request, const void* opener);
  void finish_open(Handle& handle, const wire::Reply& reply);
  void fail_open(Handle& handle);

  // Each call on a handle lies between these two.
  void begin_call(proto::HandleId id);
  void end_call(proto::HandleId id);
  // Neither ends the waits of the calls in flight.
  void close(proto::HandleId id, Handle::Ending ending = Handle::Ending::clean);
  // Returns whether any was an owner.
  bool close_all_of(const void* opener);

  // Has the broker say when the handle is readable.
  void watch(Handle& handle);
  [[nodiscard]] bool is_any_watched() const { return watched_ > 0; }

  void on_credit(const wire::Credit& credit);
  void on_readable(proto::HandleId id);
  void on_refusal(const wire::Refusal& refusal);
  // Whoever watches a handle then tries it, and finds out why.
  void wake_watchers();

  // Those of which a forked child gets a copy.
  [[nodiscard]] std::vector<proto::HandleId> inherited() const;
  // Throws Error.
  void after_fork_in_child();

 private:
  [[nodiscard]] Handle* find(proto::HandleId id) const;

  Notifier& broker_;
  proto::HandleId last_id_ = 0;
  std::map<proto::HandleId, SharedHandle> handles_;  // All but the closed ones.
  std::size_t watched_ = 0;
};

// One call on a handle, for a scope.
class CallInFlight {
 public:
  CallInFlight(Handles& handles, proto::HandleId id) : handles_(handles), id_(id) {
    handles_.begin_call(id_);
  }
  CallInFlight(const CallInFlight&) = delete;
  CallInFlight& operator=(const CallInFlight&) = delete;
  ~CallInFlight() { handles_.end_call(id_); }

 private:
  Handles& handles_;
  proto::HandleId id_;
};

}  // namespace tensorbus::detail
