#include "daemon/core/channels.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/core/by_peer.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

using proto::ProtocolError;

constexpr auto everyone = [](const auto& /*waiter*/) { return true; };

void check_capacity(std::uint64_t capacity) {
  if (capacity == 0) throw base::invalid("a capacity must be at least 1");
}

}  // namespace

std::string Channels::Route::describe() const {
  return fmt::format("{} {}", kind == Kind::channel ? "channel" : "topic", base::quote(name));
}

Error Channels::Route::ended() const {
  return base::error(ErrorCode::closed, "{} {}", describe(),
                     state == ChannelState::deleted ? "was deleted" : "is finished");
}

Error Channels::Route::loss() const {
  if (had_damaged_board) {
    return base::error(ErrorCode::unavailable,
                       "some process has overwritten the shared memory of {}, so its values may have been "
                       "lost or repeated",
                       describe());
  }
  return base::error(ErrorCode::broker_lost,
                     "release 0.2 of the broker crashed, and lost what was queued in {}", describe());
}

Channels::Opened Channels::open_channel(HandleKey key, const std::string& name,
                                        std::optional<std::uint64_t> capacity,
                                        std::optional<std::uint64_t> rejoin) {
  LimitCharge charge = admit(key);
  if (capacity) check_capacity(*capacity);
  const std::uint64_t if_new = capacity.value_or(proto::default_channel_capacity);
  auto route = rejoin ? ended_since(*rejoin, name, if_new) : nullptr;
  if (!route) route = route_named(Kind::channel, name, if_new);
  Queue& queue = route->queues.front();
  if (capacity && *capacity != queue.capacity()) {
    throw base::invalid("{} has a capacity of {}, not {}", route->describe(), queue.capacity(), *capacity);
  }
  boards_.pull(queue);
  top_up(add_handle(key, std::move(charge), route, &queue));
  return {queue.capacity(), route->serial};
}

void Channels::open_publisher(HandleKey key, const std::string& topic) {
  LimitCharge charge = admit(key);
  top_up(add_handle(key, std::move(charge), route_named(Kind::topic, topic), nullptr));
}

void Channels::subscribe(HandleKey key, const std::string& topic, std::uint64_t capacity, bool drop_oldest) {
  LimitCharge charge = admit(key);
  check_capacity(capacity);
  const auto route = route_named(Kind::topic, topic);
  SharedLimit limit = accounts_.limit(key.first, Resource::subscribed_bytes);
  add_handle(key, std::move(charge), route,
             &route->queues.emplace_back(recorder_.new_number(), capacity, drop_oldest, std::move(limit),
                                         storages_, outbox_, recorder_));
  cut_credit(*route);
}

void Channels::inherit(HandleKey key, PeerId child) {
  const Handle& original = sender_at(key);
  const HandleKey copy{child, key.second};
  Handle& handle = add_handle(copy, admit(copy), original.route, original.queue);
  handle.watched = original.watched;
  record(recorder_, handle);
}

void Channels::close(HandleKey key) {
  Handle& handle = handle_at(key);
  const auto route = handle.route;
  const Error closed = base::error(ErrorCode::closed, "the handle is closed");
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
  leave_board(handle);
  if (handle.is_subscriber()) {
    route->queues.erase(handle.own_queue);
    unblock_senders(*route);
  }
  record(recorder_, handle, false);
  route->senders.erase(&handle);
  state_.handles.erase(key);
  drop_if_unused(*route);
}

void Channels::forget(PeerId peer) {
  for (const HandleKey& key : keys_of_peer(state_.handles, peer)) close(key);
}

void Channels::receive(Call call, HandleId handle_id, std::uint64_t most, bool wait) {
  if (most == 0) throw base::invalid("cannot receive at most 0 values");
  Handle& handle = receiver_at({call.peer, handle_id});
  Route& route = *handle.route;
  if (std::exchange(route.has_untold_loss, false)) {
    record(recorder_, route);
    outbox_.refuse(call, route.loss());
  } else if (route.state == ChannelState::open || !handle.queue->values().empty()) {
    boards_.pull(*handle.queue, most);
    handle.queue->receive({call, handle_id, most});
    if (!wait) handle.queue->dismiss(call);
    boards_.serve(*handle.queue);
    unblock_senders(route);
  } else {
    if (route.state == ChannelState::finished) set_state(route, ChannelState::end_seen);
    outbox_.refuse(call, route.ended());
  }
  if (handle.watched) watch(handle.key);
}

void Channels::check_may_give_back(HandleKey key) const {
  const Queue* queue = find_queue(key);
  if (queue == nullptr) return;
  // Senders can pass a limit, but not by as much again.
  ClientLimit half = *queue->payer(state_.handles.at(key).queued);
  half.used /= 2;
  if (half.is_ignored()) throw ProtocolError("it gives back more than it can have received");
}

void Channels::give_back(HandleKey key, std::span<const SharedBundle> bundles) {
  Queue* const queue = find_queue(key);
  if (queue == nullptr) return;
  queue->push_front(bundles, state_.handles.at(key).queued);
  boards_.recall(*queue);
}

void Channels::watch(HandleKey key) {
  Handle& handle = receiver_at(key);
  if (!std::exchange(handle.watched, true)) record(recorder_, handle);
  handle.queue->arm(key);
  boards_.serve(*handle.queue);
  if (handle.route->state != ChannelState::open) handle.queue->wake_watchers();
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

void Channels::finish(HandleKey key) {
  Route& route = *sender_at(key).route;
  if (route.kind != Kind::channel) throw base::invalid("{} cannot be finished", route.describe());
  if (route.state == ChannelState::deleted) throw route.ended();
  if (route.state != ChannelState::open) return;
  route.end_charge = accounts_.charge(key.first, Resource::kept_bytes, Bundle().weight());
  boards_.recall(route.queues.front());
  end(route, ChannelState::finished);
}

void Channels::remove(const std::string& name) {
  const auto found = state_.routes.find({Kind::channel, name});
  if (found == state_.routes.end())
    throw base::error(ErrorCode::not_found, "there is no channel {}", base::quote(name));
  Route& route = *found->second;
  boards_.recall(route.queues.front());
  route.queues.front().clear();
  end(route, ChannelState::deleted);
  drop(route);
}

bool Channels::has_values(HandleKey key) const {
  const Queue* queue = find_queue(key);
  return queue != nullptr && !queue->values().empty();
}

std::vector<Channels::Info> Channels::list() const {
  std::vector<Info> routes;
  for (const auto& [key, route] : state_.routes) {
    const auto deepest =
        std::ranges::max_element(route->queues, {}, [](const Queue& queue) { return queue.values().size(); });
    const bool has_queue = deepest != route->queues.end();
    routes.push_back({route->name, route->kind == Kind::topic, route->serial,
                      has_queue ? deepest->values().size() : 0, has_queue ? deepest->capacity() : 0,
                      route->handle_count(), route->sent, route->dropped});
    if (const Board* board = has_queue ? boards_.find(*deepest) : nullptr) {
      routes.back().depth += board->admitted().values().size();
      routes.back().sent += board->values_sent();
    }
  }
  return routes;
}

void Channels::visit(const BundleVisitor& visitor) const {
  for (const auto& [key, route] : state_.routes) {
    std::string keeper;
    const auto visit_value = [&, &kept_by = *route](const Queue::Entry& value) {
      if (keeper.empty()) keeper = kept_by.describe();
      return visitor(keeper, *value.bundle);
    };
    for (const Queue& queue : route->queues) {
      const Board* const board = boards_.find(queue);
      if (!std::ranges::all_of(queue.values(), visit_value) ||
          (board != nullptr && !std::ranges::all_of(board->admitted().values(), visit_value))) {
        break;
      }
    }
  }
}

std::shared_ptr<Channels::Route> Channels::make_route(Kind kind, const std::string& name,
                                                      std::uint64_t serial, std::uint64_t capacity) {
  auto route = std::make_shared<Route>(Route{kind, name, serial, recorder_.new_number()});
  if (kind == Kind::channel)
    route->queues.emplace_back(recorder_.new_number(), capacity, false, nullptr, storages_, outbox_,
                               recorder_);
  return route;
}

std::shared_ptr<Channels::Route> Channels::route_named(Kind kind, const std::string& name,
                                                       std::uint64_t capacity) {
  auto& route = state_.routes[{kind, name}];
  if (route) return route;
  route = make_route(kind, name, ++state_.last_serial, capacity);
  recorder_.add(records::Counters{.last_serial = state_.last_serial});
  record(recorder_, *route);
  return route;
}

bool Channels::is_listed(const Route& route) const {
  const auto found = state_.routes.find({route.kind, route.name});
  return found != state_.routes.end() && found->second.get() == &route;
}

std::shared_ptr<Channels::Route> Channels::ended_since(std::uint64_t serial, const std::string& name,
                                                       std::uint64_t capacity) {
  const auto found = std::ranges::find_if(state_.recent_ends, [&](const ChannelEnd& ended) {
    return ended.serial >= serial && ended.name == name;
  });
  if (found == state_.recent_ends.end()) return nullptr;
  auto route = make_route(Kind::channel, name, found->serial, capacity);
  set_state(*route, found->state);
  return route;
}

LimitCharge Channels::admit(HandleKey key) {
  if (key.second == 0 || state_.handles.contains(key))
    throw ProtocolError("a handle's number is 0, or in use");
  return accounts_.charge(key.first, Resource::handles);
}

Channels::Handle& Channels::add_handle(HandleKey key, LimitCharge charge, std::shared_ptr<Route> route,
                                       Queue* queue) {
  Handle& handle =
      state_.handles.emplace(key, Handle{key, std::move(route), queue, std::move(charge)}).first->second;
  handle.queued = accounts_.limit(key.first, Resource::queued_bytes);
  if (handle.is_subscriber()) {
    handle.own_queue = std::prev(handle.route->queues.end());
  } else {
    handle.route->senders.insert(&handle);
  }
  if (queue != nullptr) boards_.note_not_quiet(key, *queue);
  record(recorder_, handle);
  return handle;
}

Queue* Channels::find_queue(HandleKey key) const {
  const auto found = state_.handles.find(key);
  return found == state_.handles.end() || found->second.route->state == ChannelState::deleted
             ? nullptr
             : found->second.queue;
}

Channels::Handle& Channels::handle_at(HandleKey key) {
  const auto found = state_.handles.find(key);
  if (found == state_.handles.end()) throw ProtocolError("a request names a handle that is not open");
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

void Channels::end(Route& route, ChannelState state) {
  set_state(route, state);
  cut_credit(route);
  refuse_senders(route, everyone, route.ended());
  Queue& queue = route.queues.front();
  const bool seen = queue.refuse_receivers(everyone, route.ended()) > 0;
  if (seen && state == ChannelState::finished) set_state(route, ChannelState::end_seen);
  queue.wake_watchers();
}

void Channels::set_state(Route& route, ChannelState state) {
  route.state = state;
  record(recorder_, route);
}

void Channels::drop_if_unused(const Route& route) {
  if (route.handle_count() > 0 || route.state == ChannelState::finished) return;
  if (route.queues.empty() || route.queues.front().values().empty()) drop(route);
}

void Channels::drop(const Route& route) {
  if (!is_listed(route)) return;
  if (route.state != ChannelState::open) remember({route.name, route.serial, route.state});
  const auto last_reference = state_.routes.extract({route.kind, route.name});
  record(recorder_, route);
}

void Channels::remember(const ChannelEnd& end) {
  if (state_.recent_ends.size() == proto::max_remembered_ends) state_.recent_ends.pop_front();
  record(recorder_, state_.recent_ends.emplace_back(end));
}

}  // namespace tensorbus::core
