// The receivers' side of Channels, and how routes end.
#include "daemon/core/channels.h"

#include <algorithm>

#include "base/errors.h"
#include "daemon/core/by_peer.h"
#include "proto/names.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

std::string failed_channel_of(const Route& route) { return route.name + ".failed"; }

}  // namespace

void Channels::receive(Call call, HandleId handle_id, std::uint64_t most, bool wait,
                       std::uint32_t most_attempts) {
  if (most == 0) throw base::invalid("cannot receive at most 0 values");
  Handle& handle = receiver_at({call.peer, handle_id});
  Route& route = *handle.route;
  if (most_attempts > 0 && (route.kind != RouteKind::channel || most != 1))
    throw proto::ProtocolError("a lease is for one value of a channel");
  if (most_attempts > 0) proto::checked_name(failed_channel_of(route));
  if (!std::exchange(handle.has_received, true)) handle.save(recorder_);
  if (std::exchange(route.has_untold_loss, false)) {
    routes_.note_change(route);
    outbox_.refuse(call, route.loss());
  } else {
    boards_.pull(*handle.queue, most);
    handle.queue->receive({call, handle_id, most, most_attempts, route.kind == RouteKind::inbox});
    tell_of_end(route);
    if (!wait) handle.queue->dismiss(call);
    boards_.serve(*handle.queue);
    unblock_senders(route);
  }
  if (handle.watched) watch(handle.key);
}

void Channels::settle(HandleKey key, proto::RequestId lease, Outcome outcome) {
  settle(*receiver_at(key).route, {key, lease}, outcome);
}

void Channels::settle(Route& route, Leases::Key key, Outcome outcome) {
  std::optional<Leases::Lease> lease = route.leases.end(key);
  if (!lease) return;
  Queue::Entry& value = lease->value;
  if (outcome == Outcome::failed) {
    const std::uint32_t attempts = value.bundle->failed_attempts + 1;
    const bool is_spent = attempts >= lease->most_attempts;
    auto again = std::make_shared<Bundle>(*value.bundle);
    again->number = 0;
    again->failed_attempts = is_spent ? 0 : attempts;
    value.bundle = std::move(again);
    if (is_spent) {
      const auto failed =
          routes_.named(RouteKind::channel, failed_channel_of(route), route.queue().capacity());
      outbox_.report_failed_job(fmt::format(
          "a job of {} has failed attempt {}, its last, in {}, and has moved to {}", route.describe(),
          attempts, peers_.at(key.first.first).description, failed->describe()));
      boards_.pull(failed->queue());
      ++failed->sent;
      routes_.note_tally(*failed);
      failed->queue().push_back(std::move(value));
      return tell_of_end(route);
    }
  }
  if (outcome != Outcome::done) {
    route.queue().push_front(std::move(value));
    boards_.recall(route.queue());
  }
  tell_of_end(route);
}

void Channels::withdraw(HandleKey caller, std::uint64_t call) {
  const Handle& handle = handle_at(caller);
  if (handle.role() != RouteRole::caller) throw proto::ProtocolError("only a caller can withdraw a call");
  services_.withdraw(handle, call, call);
  unblock_senders(*handle.route);
}

void Channels::check_may_give_back(HandleKey key) const {
  const Queue* queue = find_queue(key);
  if (queue == nullptr) return;
  // Senders can pass a limit, but not by as much again.
  ClientLimit half = *queue->payer(find(key)->queued);
  half.used /= 2;
  if (half.is_ignored()) throw proto::ProtocolError("it gives back more than it can have received");
}

void Channels::give_back(HandleKey key, std::span<const SharedBundle> bundles) {
  const Handle* const handle = find(key);
  if (handle == nullptr) return;
  std::vector<SharedBundle> wanted;
  if (handle->route->kind == RouteKind::service) bundles = wanted = Services::take_back(*handle, bundles);
  Queue* const queue = find_queue(key);
  if (queue == nullptr) return;
  queue->push_front(bundles, handle->queued);
  boards_.recall(*queue);
  tell_of_end(*handle->route);
}

void Channels::watch(HandleKey key) {
  Handle& handle = receiver_at(key);
  if (!std::exchange(handle.watched, true)) handle.save(recorder_);
  handle.queue->arm(key);
  boards_.serve(*handle.queue);
  if (!handle.route->may_have_more_for(key)) handle.queue->wake(key);
}

void Channels::cancel(Call call) {
  const auto is_cancelled = [&](const auto& waiter) { return waiter.call == call; };
  for (auto& [key, handle] : of_peer(state_.handles, call.peer)) {
    Route& route = *handle.route;
    if (handle.queue != nullptr) handle.queue->dismiss(call);
    if (std::ranges::none_of(route.blocked, is_cancelled)) continue;
    const ClientLimit* spent = handle.brake();
    refuse_senders(
        route, is_cancelled,
        base::error(ErrorCode::timeout, "{} is full{}{}", route.describe(), spent != nullptr ? ": " : "",
                    spent != nullptr ? spent->refusal().what() : ""));
  }
}

void Channels::finish(HandleKey key, bool if_open) {
  Route& route = *sender_at(key).route;
  if (route.kind != RouteKind::channel) throw base::invalid("{} cannot be finished", route.describe());
  if (route.state == ChannelState::deleted && !if_open) throw route.ended();
  if (route.state != ChannelState::open) return;
  if (route.owner == HandleKey())
    route.end_charge = accounts_.charge(key.first, Resource::kept_bytes, Bundle().weight());
  end(route, ChannelState::finished);
}

void Channels::remove(RouteKind kind, const std::string& name) {
  bool has_found = false;
  for (const std::shared_ptr<Route>& route : routes_.all_named(kind, name)) {
    if (route->state == ChannelState::deleted) continue;
    has_found = true;
    if (kind == RouteKind::topic) {
      end_subscriptions(*route);
      routes_.drop_if_unused(route);
      continue;
    }
    if (kind == RouteKind::service) services_.refuse_all(*route);
    empty_out(*route);
    end(*route, ChannelState::deleted);
    routes_.unlist(route);
  }
  if (!has_found) throw base::error(ErrorCode::not_found, "there is no {}", describe_route(kind, name));
}

// A Bus keeps its publishers open, so they must not end. The subscribers move to a topic that has.
void Channels::end_subscriptions(Route& topic) {
  if (topic.subscribers.empty()) return;
  const auto ended = routes_.add_unlisted(RouteKind::topic, topic.name);
  ended->queues.splice(ended->queues.end(), topic.queues);
  ended->subscribers.swap(topic.subscribers);
  for (Handle* subscriber : ended->subscribers) {
    subscriber->route = ended;
    subscriber->save(recorder_);
  }
  for (Queue& queue : ended->queues) queue.clear();
  end(*ended, ChannelState::deleted);
  unblock_senders(topic);
}

void Channels::empty_out(Route& route) {
  boards_.recall(route.queue());
  route.queue().clear();
  route.leases.clear();
}

void Channels::end(Route& route, ChannelState state) {
  boards_.recall(route.queue());
  routes_.set_state(route, state);
  cut_credit(route);
  refuse_senders(
      route, [](const Route::BlockedSender& /*any*/) { return true; }, route.ended());
  tell_of_end(route);
}

void Channels::tell_of_end(Route& route) {
  if (route.state == ChannelState::open) return;
  const auto gets_no_more = [&](HandleKey receiver) { return !route.may_have_more_for(receiver); };
  for (Queue& queue : route.queues) {
    const bool is_seen = queue.refuse_receivers(gets_no_more, route.drained()) > 0;
    if (is_seen && route.state == ChannelState::finished) routes_.set_state(route, ChannelState::end_seen);
    queue.wake_watchers(gets_no_more);
  }
}

std::uint64_t Channels::depth(HandleKey key) {
  const Handle& handle = handle_at(key);
  if (handle.queue == nullptr) throw proto::ProtocolError("a publisher has no queue");
  return handle.queue->values().size() + boards_.count(*handle.queue);
}

bool Channels::has_values(HandleKey key) const {
  const Queue* queue = find_queue(key);
  return queue != nullptr && !queue->values().empty();
}

bool Channels::may_have_requests(HandleKey key) const {
  const Handle* const handle = find(key);
  return handle != nullptr && handle->route->kind == RouteKind::service &&
         (has_values(key) || boards_.find(*handle->queue) != nullptr);
}

}  // namespace tensorbus::core
