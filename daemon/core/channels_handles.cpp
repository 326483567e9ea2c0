// How Channels opens, finds and closes handles.
#include <algorithm>

#include "base/errors.h"
#include "daemon/core/by_peer.h"
#include "daemon/core/channels.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

using proto::ProtocolError;

std::uint64_t checked_capacity(Channels::Capacity capacity) {
  if (capacity == 0U) throw base::invalid("a capacity must be at least 1");
  return capacity.value_or(proto::default_channel_capacity);
}

}  // namespace

Channels::Opened Channels::open_channel(HandleKey key, const std::string& name, Capacity capacity,
                                        std::optional<std::uint64_t> rejoin) {
  LimitCharge charge = admit(key);
  const std::uint64_t if_new = checked_capacity(capacity);
  auto route = rejoin ? routes_.ended_since(*rejoin, name, if_new) : nullptr;
  if (!route) route = routes_.named(RouteKind::channel, name, if_new);
  Queue& queue = route->queue();
  if (capacity && !rejoin && *capacity != queue.capacity()) {
    throw base::invalid("{} has a capacity of {}, not {}", route->describe(), queue.capacity(), *capacity);
  }
  boards_.pull(queue);
  top_up(add_handle(key, std::move(charge), route, &queue));
  return {queue.capacity(), route->serial};
}

Channels::Opened Channels::open_owned(HandleKey key, const std::string& name, Capacity capacity) {
  LimitCharge charge = admit(key);
  const std::uint64_t if_new = checked_capacity(capacity);
  const auto earlier = routes_.listed(RouteKind::channel, name);
  if (earlier && earlier->state != ChannelState::open) {
    routes_.unlist(earlier);
  } else if (earlier && earlier->owner != HandleKey()) {
    throw base::error(ErrorCode::unavailable, "{} is owned by {}", earlier->describe(),
                      peers_.at(earlier->owner.first).description);
  }
  const auto route = routes_.named(RouteKind::channel, name, if_new);
  empty_out(*route);
  route->owner = key;
  route->has_untold_loss = false;
  routes_.note_change(*route);
  set_capacity(*route, capacity);
  top_up(add_handle(key, std::move(charge), route, &route->queue()));
  return {route->queue().capacity(), route->serial};
}

void Channels::open_publisher(HandleKey key, const std::string& topic) {
  LimitCharge charge = admit(key);
  top_up(add_handle(key, std::move(charge), routes_.named(RouteKind::topic, topic), nullptr));
}

void Channels::subscribe(HandleKey key, const std::string& topic, std::uint64_t capacity, bool drop_oldest) {
  LimitCharge charge = admit(key);
  Queue::Terms terms{checked_capacity(capacity), drop_oldest,
                     accounts_.limit(key.first, Resource::subscribed_bytes)};
  const auto route = routes_.named(RouteKind::topic, topic);
  add_handle(key, std::move(charge), route, &routes_.add_queue(*route, std::move(terms)));
  cut_credit(*route);
}

Channels::Opened Channels::open_worker(HandleKey key, const std::string& service, Capacity capacity) {
  LimitCharge charge = admit(key);
  const auto route = routes_.named(RouteKind::service, service, checked_capacity(capacity));
  set_capacity(*route, capacity);
  add_handle(key, std::move(charge), route, &route->queue());
  return {route->queue().capacity(), route->serial};
}

// The service is made only with its caller, since nothing else would ever drop it.
Channels::Opened Channels::open_inbox(HandleKey key, const std::string& service) {
  LimitCharge charge = admit(key);
  const auto inbox = routes_.add_unlisted(RouteKind::inbox, service);
  inbox->owner = key;
  routes_.add_queue(*inbox,
                    {Queue::unlimited, false, accounts_.limit(key.first, Resource::subscribed_bytes)});
  routes_.note_change(*inbox);
  add_handle(key, std::move(charge), inbox, &inbox->queue());
  return {services_.most_backlog_bytes(), inbox->serial};
}

Channels::Opened Channels::open_caller(HandleKey key, std::uint64_t inbox) {
  LimitCharge charge = admit(key);
  const auto answers = inbox_at(inbox);
  if (answers->owner.first != key.first || answers->service)
    throw ProtocolError("a caller names an inbox that is not its own");
  const auto route = routes_.named(RouteKind::service, answers->name, proto::default_channel_capacity);
  answers->service = route;
  routes_.note_change(*answers);
  boards_.pull(route->queue());
  Handle& caller = add_handle(key, std::move(charge), route, &route->queue());
  make_caller(caller, inbox);
  caller.save(recorder_);
  top_up(caller);
  return {route->queue().capacity(), route->serial};
}

Channels::Opened Channels::open_answerer(HandleKey key, std::uint64_t inbox) {
  LimitCharge charge = admit(key);
  const auto route = inbox_at(inbox);
  add_handle(key, std::move(charge), route, &route->queue());
  return {route->queue().capacity(), route->serial};
}

void Channels::inherit(HandleKey key, PeerId child) {
  const Handle& original = sender_at(key);
  const HandleKey copy{child, key.second};
  Handle& handle = add_handle(copy, admit(copy), original.route, original.queue);
  handle.watched = original.watched;
  handle.save(recorder_);
}

void Channels::close(HandleKey key) {
  Handle& handle = handle_at(key);
  const auto route = handle.route;
  end_waits(handle);
  leave_board(handle);
  end_duties(handle);
  recorder_.add(records::Handle{key.first, key.second});
  route->senders.erase(&handle);
  route->subscribers.erase(&handle);
  route->callers.erase(handle.inbox);
  state_.handles.erase(key);
  unblock_senders(*route);
  routes_.drop_if_unused(route);
}

void Channels::end_waits(Handle& handle) {
  const Error closed = base::error(ErrorCode::closed, "the handle is closed");
  refuse_senders(
      *handle.route, [&](const Route::BlockedSender& sender) { return sender.handle == &handle; }, closed);
  if (handle.queue == nullptr) return;
  handle.queue->disarm(handle.key);
  handle.queue->refuse_receivers([&](HandleKey receiver) { return receiver == handle.key; }, closed);
}

void Channels::end_duties(Handle& handle) {
  Route& route = *handle.route;
  while (!route.leases.of(handle.key).empty())
    settle(route, route.leases.of(handle.key).back().first, Outcome::failed);
  const RouteRole role = handle.role();
  if (role == RouteRole::subscriber) route.queues.erase(handle.own_queue);
  if (role == RouteRole::caller) services_.withdraw(handle, 0, UINT64_MAX);
  if (route.kind == RouteKind::service && is_peers_last(handle, RouteRole::worker)) {
    // The board stays if the peer is a caller too.
    boards_.count(route.queue());
    services_.lose_worker(route, handle.key.first);
  }
  if (role != RouteRole::owner) return;
  route.owner = {};
  if (route.kind == RouteKind::inbox) {
    empty_out(route);
    routes_.set_state(route, ChannelState::deleted);
    for (const Handle* answerer : route.senders) {
      if (answerer != &handle) outbox_.caller_gone(answerer->key.first, route.serial);
    }
  } else if (route.state == ChannelState::open) {
    end(route, ChannelState::owner_gone);
  }
  routes_.note_change(route);
  routes_.unlist(handle.route);
}

// What one of its handles gives back must not go to another.
void Channels::forget(PeerId peer) {
  for (auto& [key, handle] : of_peer(state_.handles, peer)) end_waits(handle);
  for (const HandleKey& key : keys_of_peer(state_.handles, peer)) close(key);
}

LimitCharge Channels::admit(HandleKey key) {
  if (key.second == 0 || state_.handles.contains(key))
    throw ProtocolError("a handle's number is 0, or in use");
  return accounts_.charge(key.first, Resource::handles);
}

Handle& Channels::add_handle(HandleKey key, LimitCharge charge, std::shared_ptr<Route> route, Queue* queue) {
  Handle& handle =
      state_.handles.emplace(key, Handle{key, std::move(route), queue, std::move(charge)}).first->second;
  handle.queued = accounts_.limit(key.first, Resource::queued_bytes);
  if (handle.role() == RouteRole::subscriber) {
    handle.own_queue = std::prev(handle.route->queues.end());
    handle.route->subscribers.insert(&handle);
  } else {
    handle.route->senders.insert(&handle);
  }
  if (queue != nullptr) boards_.note_not_quiet(key, *queue);
  handle.save(recorder_);
  return handle;
}

void Channels::make_caller(Handle& handle, std::uint64_t inbox) {
  handle.inbox = inbox;
  handle.answers = accounts_.limit(handle.key.first, Resource::subscribed_bytes);
  handle.route->callers[inbox] = handle.key.first;
}

// A board's seats know the capacity.
void Channels::set_capacity(Route& route, Capacity capacity) {
  if (capacity && *capacity != route.queue().capacity()) {
    boards_.recall(route.queue());
    route.queue().set_capacity(*capacity);
    cut_credit(route);
  }
  unblock_senders(route);
}

std::shared_ptr<Route> Channels::inbox_at(std::uint64_t serial) const {
  auto inbox = routes_.unlisted(serial);
  if (inbox && inbox->kind == RouteKind::inbox && inbox->state == ChannelState::open) return inbox;
  throw base::error(ErrorCode::closed, "the caller has gone");
}

bool Channels::is_peers_last(const Handle& handle, std::optional<RouteRole> role) {
  return std::ranges::none_of(handle.route->senders, [&](const Handle* other) {
    return other != &handle && other->key.first == handle.key.first && (!role || other->role() == role);
  });
}

const Handle* Channels::find(HandleKey key) const {
  const auto found = state_.handles.find(key);
  return found == state_.handles.end() ? nullptr : &found->second;
}

Queue* Channels::find_queue(HandleKey key) const {
  const Handle* const handle = find(key);
  return handle == nullptr || handle->route->state == ChannelState::deleted ? nullptr : handle->queue;
}

Handle& Channels::handle_at(HandleKey key) {
  const auto found = state_.handles.find(key);
  if (found == state_.handles.end()) throw ProtocolError("a request names a handle that is not open");
  return found->second;
}

Handle& Channels::sender_at(HandleKey key) {
  Handle& handle = handle_at(key);
  if (handle.role() == RouteRole::subscriber) throw ProtocolError("a subscriber's handle was used to send");
  return handle;
}

Handle& Channels::receiver_at(HandleKey key) {
  Handle& handle = handle_at(key);
  if (handle.queue == nullptr) throw ProtocolError("a publisher's handle was used to receive");
  if (!handle.may_receive()) throw ProtocolError("a handle that only sends was used to receive");
  return handle;
}

}  // namespace tensorbus::core
