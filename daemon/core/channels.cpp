#include "daemon/core/channels.h"

#include <algorithm>

#include "daemon/core/by_peer.h"
#include "proto/errors.h"

namespace tensorbus::core {
namespace {

using proto::ProtocolError;

constexpr auto everyone = [](const auto& /*waiter*/) { return true; };

void check_capacity(std::uint64_t capacity) {
  if (capacity == 0) throw proto::invalid("a capacity must be at least 1");
}

}  // namespace

std::string Channels::Route::describe() const {
  return fmt::format("{} {:?}", kind == Kind::channel ? "channel" : "topic", name);
}

Error Channels::Route::ended() const {
  return proto::error(ErrorCode::closed, "{} {}", describe(),
                      state == State::deleted ? "was deleted" : "is finished");
}

// How many more values one sender may add.
std::uint64_t Channels::Route::window() const {
  std::uint64_t room = state == State::open ? proto::max_send_window : 0;
  for (const Queue& queue : queues) room = std::min(room, queue.room());
  return room;
}

Channels::Opened Channels::open_channel(HandleKey key, const std::string& name,
                                        std::optional<std::uint64_t> capacity,
                                        std::optional<std::uint64_t> rejoin) {
  check_unused(key);
  if (capacity) check_capacity(*capacity);
  auto route = rejoin ? ended_since(*rejoin, name) : nullptr;
  if (!route) route = route_named(Kind::channel, name);
  if (route->queues.empty()) {
    route->queues.emplace_back(capacity.value_or(proto::default_channel_capacity), false, storages_, outbox_);
  }
  Queue& queue = route->queues.front();
  if (capacity && *capacity != queue.capacity()) {
    throw proto::invalid("{} has a capacity of {}, not {}", route->describe(), queue.capacity(), *capacity);
  }
  top_up(add_handle(key, route, &queue));
  return {queue.capacity(), route->serial};
}

void Channels::open_publisher(HandleKey key, const std::string& topic) {
  check_unused(key);
  top_up(add_handle(key, route_named(Kind::topic, topic), nullptr));
}

void Channels::subscribe(HandleKey key, const std::string& topic, std::uint64_t capacity, bool drop_oldest) {
  check_unused(key);
  check_capacity(capacity);
  const auto route = route_named(Kind::topic, topic);
  add_handle(key, route, &route->queues.emplace_back(capacity, drop_oldest, storages_, outbox_));
  cut_credit(*route);
}

void Channels::inherit(HandleKey key, PeerId child) {
  const Handle& original = sender_at(key);
  const HandleKey copy{child, key.second};
  check_unused(copy);
  add_handle(copy, original.route, original.queue).watched = original.watched;
}

void Channels::close(HandleKey key) {
  Handle& handle = handle_at(key);
  const auto route = handle.route;
  const Error closed = proto::error(ErrorCode::closed, "the handle is closed");
  refuse_senders(
      *route, [&](const BlockedSender& sender) { return sender.handle == &handle; }, closed);
  if (handle.queue != nullptr) {
    handle.queue->disarm(key);
    handle.queue->refuse_receivers(
        [&](const Queue::Receiver& receiver) {
          return HandleKey{receiver.call.peer, receiver.handle} == key;
        },
        closed);
  }
  if (handle.is_subscriber()) {
    route->queues.remove_if([&](const Queue& queue) { return &queue == handle.queue; });
    unblock_senders(*route);
  }
  route->handles.erase(&handle);
  handles_.erase(key);
  drop_if_unused(*route);
}

void Channels::forget(PeerId peer) {
  for (const HandleKey& key : keys_of_peer(handles_, peer)) close(key);
}

void Channels::send(HandleKey key, const SharedBundle& bundle) {
  Handle& sender = sender_at(key);
  if (sender.sent == sender.highest_limit) throw ProtocolError("a send has no credit");
  ++sender.sent;
  Route& route = *sender.route;
  if (route.state != State::open) return outbox_.refuse_send(key.first, key.second, route.ended());
  for (Queue& queue : route.queues) queue.push(bundle);
  top_up(sender);
}

void Channels::await_room(Call call, HandleId handle_id, bool wait) {
  Handle& sender = sender_at({call.peer, handle_id});
  Route& route = *sender.route;
  if (route.state != State::open) throw route.ended();
  route.blocked.push_back({call, &sender});
  unblock_senders(route);
  if (!wait && sender.credit() == 0) cancel(call);
}

void Channels::receive(Call call, HandleId handle_id, std::uint64_t most, bool wait) {
  if (most == 0) throw proto::invalid("cannot receive at most 0 values");
  const Handle& handle = receiver_at({call.peer, handle_id});
  Route& route = *handle.route;
  if (route.state == State::open || !handle.queue->values().empty()) {
    handle.queue->receive({call, handle_id, most});
    if (!wait) handle.queue->dismiss(call);
    unblock_senders(route);
  } else {
    if (route.state == State::finished) route.state = State::end_seen;
    outbox_.refuse(call, route.ended());
  }
  if (handle.watched) watch(handle.key);
}

void Channels::give_back(HandleKey key, std::span<const SharedBundle> bundles) {
  if (Queue* queue = find_queue(key)) queue->push_front(bundles);
}

void Channels::watch(HandleKey key) {
  Handle& handle = receiver_at(key);
  handle.watched = true;
  handle.queue->arm(key);
  if (handle.route->state != State::open) handle.queue->wake_watchers();
}

void Channels::cancel(Call call) {
  const auto is_cancelled = [&](const auto& waiter) { return waiter.call == call; };
  for (auto& [key, handle] : of_peer(handles_, call.peer)) {
    Route& route = *handle.route;
    if (handle.queue != nullptr) handle.queue->dismiss(call);
    if (std::ranges::any_of(route.blocked, is_cancelled)) {
      refuse_senders(route, is_cancelled, proto::error(ErrorCode::timeout, "{} is full", route.describe()));
    }
  }
}

void Channels::finish(HandleKey key) {
  Route& route = *sender_at(key).route;
  if (route.kind != Kind::channel) throw proto::invalid("{} cannot be finished", route.describe());
  if (route.state == State::deleted) throw route.ended();
  if (route.state == State::open) end(route, State::finished);
}

void Channels::remove(const std::string& name) {
  const auto found = routes_.find({Kind::channel, name});
  if (found == routes_.end()) throw proto::error(ErrorCode::not_found, "there is no channel {:?}", name);
  Route& route = *found->second;
  route.queues.front().clear();
  end(route, State::deleted);
  drop(route);
}

bool Channels::has_values(HandleKey key) const {
  const Queue* queue = find_queue(key);
  return queue != nullptr && !queue->values().empty();
}

void Channels::visit(const BundleVisitor& visitor) const {
  for (const auto& [key, route] : routes_) {
    const std::string keeper = route->describe();
    for (const Queue& queue : route->queues) {
      for (const SharedBundle& bundle : queue.values()) visitor(keeper, *bundle);
    }
  }
}

std::shared_ptr<Channels::Route> Channels::route_named(Kind kind, const std::string& name) {
  auto& route = routes_[{kind, name}];
  if (!route) route = std::make_shared<Route>(Route{kind, name, ++last_serial_});
  return route;
}

std::shared_ptr<Channels::Route> Channels::ended_since(std::uint64_t serial, const std::string& name) const {
  const auto found = std::ranges::find_if(
      recent_ends_, [&](const End& ended) { return ended.serial >= serial && ended.name == name; });
  if (found == recent_ends_.end()) return nullptr;
  return std::make_shared<Route>(Route{Kind::channel, name, found->serial, found->state});
}

void Channels::check_unused(HandleKey key) const {
  if (key.second == 0 || handles_.contains(key)) throw ProtocolError("a handle's number is 0, or in use");
}

Channels::Handle& Channels::add_handle(HandleKey key, std::shared_ptr<Route> route, Queue* queue) {
  Handle& handle = handles_.emplace(key, Handle{key, std::move(route), queue}).first->second;
  handle.route->handles.insert(&handle);
  return handle;
}

Queue* Channels::find_queue(HandleKey key) const {
  const auto found = handles_.find(key);
  return found == handles_.end() || found->second.route->state == State::deleted ? nullptr
                                                                                 : found->second.queue;
}

Channels::Handle& Channels::handle_at(HandleKey key) {
  const auto found = handles_.find(key);
  if (found == handles_.end()) throw ProtocolError("a request names a handle that is not open");
  return found->second;
}

Channels::Handle& Channels::sender_at(HandleKey key) {
  Handle& handle = handle_at(key);
  if (handle.is_subscriber()) throw ProtocolError("a subscriber's handle was used to send");
  return handle;
}

Channels::Handle& Channels::receiver_at(HandleKey key) {
  Handle& handle = handle_at(key);
  if (handle.queue == nullptr) throw ProtocolError("a publisher's handle was used to receive");
  return handle;
}

// Waits until half the credit is used, so that one message to the sender covers many from it.
void Channels::top_up(Handle& sender) {
  const std::uint64_t window = sender.route->window();
  if (window == 0 || sender.credit() > window / 2) return;
  sender.limit = sender.sent + window;
  sender.highest_limit = std::max(sender.highest_limit, sender.limit);
  outbox_.raise_credit(sender.key.first, sender.key.second, sender.limit);
}

void Channels::unblock_senders(Route& route) {
  route.blocked.remove_if([&](const BlockedSender& sender) {
    top_up(*sender.handle);
    if (sender.handle->credit() == 0) return false;
    outbox_.answer(sender.call, 0);
    return true;
  });
}

void Channels::cut_credit(Route& route) {
  const std::uint64_t window = route.window();
  for (Handle* handle : route.handles) {
    if (handle->credit() <= window) continue;
    handle->limit = handle->sent + window;
    outbox_.lower_credit(handle->key.first, handle->key.second, handle->limit);
  }
}

void Channels::refuse_senders(Route& route, const std::function<bool(const BlockedSender&)>& which,
                              const Error& reason) {
  route.blocked.remove_if([&](const BlockedSender& sender) {
    if (!which(sender)) return false;
    outbox_.refuse(sender.call, reason);
    return true;
  });
}

void Channels::end(Route& route, State state) {
  route.state = state;
  cut_credit(route);
  refuse_senders(route, everyone, route.ended());
  Queue& queue = route.queues.front();
  const bool seen = queue.refuse_receivers(everyone, route.ended()) > 0;
  if (seen && state == State::finished) route.state = State::end_seen;
  queue.wake_watchers();
}

void Channels::drop_if_unused(const Route& route) {
  if (!route.handles.empty() || route.state == State::finished) return;
  if (route.queues.empty() || route.queues.front().values().empty()) drop(route);
}

void Channels::drop(const Route& route) {
  const auto found = routes_.find({route.kind, route.name});
  if (found == routes_.end() || found->second.get() != &route) return;
  if (route.state != State::open) {
    if (recent_ends_.size() == proto::max_remembered_ends) recent_ends_.pop_front();
    recent_ends_.push_back({route.name, route.serial, route.state});
  }
  routes_.erase(found);
}

}  // namespace tensorbus::core
