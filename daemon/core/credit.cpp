// The senders' side of Channels.
#include <algorithm>

#include "daemon/core/by_peer.h"
#include "daemon/core/channels.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {

// Its `send` has returned, so a value is kept even if the credit has been cut meanwhile.
void Channels::spend_credit(Handle& sender) {
  if (sender.sent == sender.highest_limit || (sender.credit() == 0 && sender.queued->is_ignored()))
    throw proto::ProtocolError("a send has no credit");
  ++sender.sent;
  sender.save(recorder_);
}

void Channels::refuse_send(HandleKey key, std::string_view metadata, const Error& reason) {
  Handle& sender = sender_at(key);
  if (sender.role() != RouteRole::worker) spend_credit(sender);
  if (sender.route->kind == RouteKind::service)
    return services_.refuse_value(sender, metadata, reason.what());
  outbox_.refuse_send(key.first, key.second, reason);
}

void Channels::send(HandleKey key, const SharedBundle& bundle) {
  Handle& sender = sender_at(key);
  Route& route = *sender.route;
  if (sender.role() == RouteRole::worker) return services_.answer(sender, bundle);
  if (route.kind == RouteKind::inbox || bundle->call().inbox != sender.inbox)
    throw proto::ProtocolError("a value's envelope does not fit its handle");
  const bool is_late = sender.credit() == 0;
  spend_credit(sender);
  if (route.state != ChannelState::open && sender.inbox != 0) return services_.refuse(route, bundle->call());
  if (route.state != ChannelState::open) return outbox_.refuse_send(key.first, key.second, route.ended());
  ++route.sent;
  for (Queue& queue : route.queues) {
    boards_.pull(queue);
    route.dropped += queue.push(bundle, sender.queued);
    const ClientLimit* spent = queue.brake(sender.queued);
    if (!is_late && spent != nullptr && spent->is_overdrawn()) cut_credit_on(*spent);
  }
  routes_.note_tally(route);
  if (sender.brake() != nullptr) cut_credit(sender);
  top_up(sender);
}

void Channels::await_room(Call call, HandleId handle_id, bool wait) {
  Handle& sender = sender_at({call.peer, handle_id});
  Route& route = *sender.route;
  if (route.state != ChannelState::open) throw route.ended();
  // Only values that leave through the broker can make room for a sender that waits here.
  if (sender.queue != nullptr) {
    boards_.note_not_quiet(sender.key, *sender.queue);
    boards_.pull(*sender.queue);
  }
  route.blocked.push_back({call, &sender});
  unblock_senders(route);
  if (!wait && sender.credit() == 0) cancel(call);
}

void Channels::advance(Time now) {
  boards_.advance(now);
  tell_callers_of_damage();
  if (state_.braked.empty()) return;
  for (const HandleKey& key : std::exchange(state_.braked, {})) {
    if (const auto sender = state_.handles.find(key); sender != state_.handles.end())
      unblock_senders(*sender->second.route);
  }
}

// Waits until half the credit is used, so that one message to the sender covers many from it.
void Channels::top_up(Handle& sender) {
  const std::uint64_t window = sender.window();
  if (window == 0 || sender.credit() > window / 2) return;
  sender.limit = sender.sent + window;
  sender.highest_limit = std::max(sender.highest_limit, sender.limit);
  sender.save(recorder_);
  outbox_.raise_credit(sender.key.first, sender.key.second, sender.limit);
}

void Channels::unblock_senders(Route& route) {
  route.blocked.remove_if([&](const Route::BlockedSender& sender) {
    top_up(*sender.handle);
    if (sender.handle->credit() == 0) {
      if (sender.handle->brake() != nullptr) state_.braked.insert(sender.handle->key);
      return false;
    }
    outbox_.answer(sender.call, 0);
    return true;
  });
}

void Channels::cut_credit(Handle& sender) {
  if (sender.credit() == 0 || sender.credit() <= sender.window()) return;
  sender.limit = sender.sent + sender.window();
  sender.save(recorder_);
  outbox_.lower_credit(sender.key.first, sender.key.second, sender.limit);
}

void Channels::cut_credit(Route& route) {
  for (Handle* handle : route.senders) cut_credit(*handle);
}

// Each handle has credit of its own, so a sender with many channels could go on far past its limit.
void Channels::cut_credit_on(const ClientLimit& overdrawn) {
  for (auto& [key, handle] : of_peer(state_.handles, overdrawn.peer))
    handle.role() == RouteRole::subscriber ? cut_credit(*handle.route) : cut_credit(handle);
}

void Channels::refuse_senders(Route& route, const std::function<bool(const Route::BlockedSender&)>& which,
                              const Error& reason) {
  route.blocked.remove_if([&](const Route::BlockedSender& sender) {
    if (!which(sender)) return false;
    outbox_.refuse(sender.call, reason);
    return true;
  });
}

}  // namespace tensorbus::core
