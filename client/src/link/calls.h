#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "client/src/link/notifier.h"
#include "client/src/link/wait.h"
#include "proto/ids.h"

namespace tensorbus::detail {

// The calls that this process has made and not finished with: their ids, their replies and their
// cancellation. It touches no socket and reads no clock.
//
// A call is *abandoned* if its caller has left before the reply came, as when the broker is stopped.
class Calls {
 public:
  using ReplyHandler = std::function<void(wire::Reply&)>;

  explicit Calls(Notifier& broker) : broker_(broker) {}

  // Gives the request its id. `wake` runs when the reply has come.
  void start(wire::Request& request, std::function<void()> wake = nullptr);
  // The same, for a call that no thread waits for.
  void start_unattended(wire::Request& request, ReplyHandler on_reply);
  // Takes a reply over, unless its call is abandoned. Then it returns that call's source, and the caller must
  // give back what the reply has. Throws ProtocolError.
  std::optional<proto::HandleId> answer(wire::Reply& reply);
  // Forgets the call. Nothing if no reply has come.
  std::optional<wire::Reply> finish(proto::RequestId id);
  // `source` is the handle that the call takes values from, or 0. `on_reply` takes the place of the caller.
  void abandon(proto::RequestId id, proto::HandleId source, ReplyHandler on_reply = nullptr);

  // `wait` must last until end_wait(), which cancels the call unless that is over.
  void begin_wait(proto::RequestId id, Wait& wait);
  void end_wait(proto::RequestId id);
  void end_closed_waits();
  // Also gives up a claim that a finished call has won.
  void cancel(proto::RequestId id);

  [[nodiscard]] bool is_over(proto::RequestId id) const { return calls_.at(id).reply.has_value(); }
  [[nodiscard]] bool brought_values(proto::RequestId id) const;
  // Whether any call has brought values, and its thread has yet to finish it.
  [[nodiscard]] bool has_values_to_take_up() const;
  [[nodiscard]] bool has_abandoned(proto::HandleId source) const {
    return abandoned_sources_.contains(source);
  }
  [[nodiscard]] bool empty() const { return calls_.empty(); }

  // No reply will come any more.
  void forget_abandoned();
  // The threads that made the calls do not exist here.
  void after_fork_in_child();

  // Values that an unattended call has brought, and that are still to be taken up.
  std::size_t kept_values = 0;

 private:
  struct Call {
    std::optional<wire::Reply> reply{};
    Wait* wait = nullptr;
    bool is_abandoned = false;
    proto::HandleId source = 0;
    ReplyHandler on_reply{};
    std::function<void()> wake{};
  };

  Notifier& broker_;
  proto::RequestId last_id_ = 0;
  std::map<proto::RequestId, Call> calls_;
  std::multiset<proto::HandleId> abandoned_sources_;
};

}  // namespace tensorbus::detail
