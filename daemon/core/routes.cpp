#include "daemon/core/routes.h"

#include <algorithm>

#include "daemon/core/restorer.h"

namespace tensorbus::core {

std::shared_ptr<Route> Routes::make(RouteKind kind, const std::string& name, std::uint64_t serial) {
  return std::make_shared<Route>(kind, name, serial, recorder_.new_number(), outbox_, recorder_);
}

std::uint64_t Routes::new_serial() {
  recorder_.add(records::Counters{.last_serial = ++state_.last_serial});
  return state_.last_serial;
}

Queue& Routes::add_queue(Route& route, Queue::Terms terms, std::uint64_t number) {
  if (route.kind != RouteKind::topic) terms.observer = &route;
  return route.queues.emplace_back(number != 0 ? number : recorder_.new_number(), std::move(terms), storages_,
                                   outbox_, recorder_);
}

std::shared_ptr<Route> Routes::named(RouteKind kind, const std::string& name, std::uint64_t capacity) {
  auto& route = state_.listed[{kind, name}];
  if (route) return route;
  route = make(kind, name, new_serial());
  if (kind != RouteKind::topic) add_queue(*route, {capacity});
  note_change(*route);
  return route;
}

std::shared_ptr<Route> Routes::add_unlisted(RouteKind kind, const std::string& name) {
  const std::uint64_t serial = new_serial();
  return state_.unlisted[serial] = make(kind, name, serial);
}

std::shared_ptr<Route> Routes::ended_since(std::uint64_t serial, const std::string& name,
                                           std::uint64_t capacity) {
  const auto found = std::ranges::find_if(state_.recent_ends, [&](const records::End& ended) {
    return ended.serial >= serial && ended.name == name;
  });
  if (found == state_.recent_ends.end()) return nullptr;
  std::shared_ptr<Route>& route = state_.unlisted[found->serial];
  if (route) return route;
  route = make(RouteKind::channel, name, found->serial);
  add_queue(*route, {capacity});
  set_state(*route, static_cast<ChannelState>(found->state));
  return route;
}

std::shared_ptr<Route> Routes::listed(RouteKind kind, const std::string& name) const {
  const auto found = state_.listed.find({kind, name});
  return found == state_.listed.end() ? nullptr : found->second;
}

std::shared_ptr<Route> Routes::unlisted(std::uint64_t serial) const {
  const auto found = state_.unlisted.find(serial);
  return found == state_.unlisted.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Route>> Routes::all() const {
  std::vector<std::shared_ptr<Route>> routes;
  routes.reserve(state_.listed.size() + state_.unlisted.size());
  for (const auto& [name, route] : state_.listed) routes.push_back(route);
  for (const auto& [serial, route] : state_.unlisted) routes.push_back(route);
  return routes;
}

std::vector<std::shared_ptr<Route>> Routes::all_named(RouteKind kind, const std::string& name) const {
  std::vector<std::shared_ptr<Route>> routes;
  if (auto route = listed(kind, name)) routes.push_back(std::move(route));
  for (const auto& [serial, route] : state_.unlisted) {
    if (route->kind == kind && route->name == name) routes.push_back(route);
  }
  return routes;
}

void Routes::set_state(Route& route, ChannelState state) const {
  route.state = state;
  note_change(route);
}

void Routes::unlist(const std::shared_ptr<Route>& route) {
  if (listed(route->kind, route->name) != route) return;
  if (route->kind == RouteKind::channel && route->state != ChannelState::open)
    remember({route->name, route->serial, static_cast<std::uint32_t>(route->state)});
  if (route->handle_count() > 0) state_.unlisted[route->serial] = route;
  state_.listed.erase({route->kind, route->name});
  note_change(*route);
}

void Routes::drop_if_unused(const std::shared_ptr<Route>& route) {
  if (route->handle_count() > 0) return;
  if (unlisted(route->serial) == route) state_.unlisted.erase(route->serial);
  if (route->state != ChannelState::finished && (route->queues.empty() || route->queue().values().empty()))
    unlist(route);
}

void Routes::remember(const records::End& end) {
  if (state_.recent_ends.size() == proto::max_remembered_ends) state_.recent_ends.pop_front();
  recorder_.add(state_.recent_ends.emplace_back(end));
}

void Routes::record(Recorder& recorder, const Route& route) const {
  // Queues, handles, leases and taken requests record themselves, and record_tally() has the two counts. The
  // handles give the `callers` again and the queue `queued_by_inbox` and the `backlog`, and the `tally`
  // starts anew with each broker.
  const auto& [kind, name, serial, number, state, queues, senders, subscribers, blocked, sent, dropped,
               end_charge, has_untold_loss, had_damaged_board, owner, leases, taken, callers, queued_by_inbox,
               tally, service, backlog] = route;
  recorder.add(records::Route{number, name, static_cast<std::uint32_t>(kind), serial,
                              static_cast<std::uint32_t>(state), listed(kind, name).get() == &route,
                              kind != RouteKind::topic ? queues.front().number() : 0, end_charge.payer(),
                              has_untold_loss, had_damaged_board, owner, service ? service->number : 0});
}

void Routes::record_tally(Recorder& recorder, const Route& route) {
  recorder.add(records::Tally{route.number, route.sent, route.dropped});
}

void Routes::save(Recorder& recorder, std::set<const Route*> reached) const {
  const auto& [by_name, by_serial, recent_ends, last_serial] = state_;
  recorder.add(records::Counters{.last_serial = last_serial});
  for (const records::End& end : recent_ends) recorder.add(end);
  for (const auto& [name, route] : by_name) reached.insert(route.get());
  for (const auto& [serial, route] : by_serial) {
    if (route->service) reached.insert(route->service.get());
  }
  for (const Route* route : reached) {
    record(recorder, *route);
    record_tally(recorder, *route);
    for (const Queue& queue : route->queues) queue.save(recorder);
    route->leases.save(recorder);
    route->taken.save(recorder);
  }
}

std::map<std::uint64_t, std::shared_ptr<Route>> Routes::restore(Restorer& restorer) {
  state_.last_serial = restorer.saved.counters.last_serial;
  for (const records::End& saved : restorer.saved.ends) {
    check_record(saved.state != 0 && saved.state <= static_cast<std::uint32_t>(ChannelState::owner_gone),
                 "end of a channel");
    remember(saved);
  }
  std::map<std::uint64_t, std::shared_ptr<Route>> routes;
  const auto route_at = [&](std::uint64_t number) {
    std::shared_ptr<Route>& route = routes[number];
    return route ? route : route = restore_route(restorer, number);
  };
  for (const auto& [number, saved] : restorer.saved.routes) {
    if (!saved.is_listed) continue;
    const std::shared_ptr<Route> route = route_at(number);
    check_record(route->kind != RouteKind::inbox &&
                     state_.listed.emplace(std::pair(route->kind, route->name), route).second,
                 "channel");
  }
  for (const auto& [key, handle] : restorer.saved.handles) {
    const std::shared_ptr<Route> route = route_at(handle.route);
    const records::Route& saved = restorer.saved.routes.at(handle.route);
    if (!saved.is_listed) state_.unlisted.emplace(route->serial, route);
    if (route->kind != RouteKind::inbox || saved.service == 0) continue;
    const std::shared_ptr<Route> service = route_at(saved.service);
    check_record(service->kind == RouteKind::service, "inbox");
    route->service = service;
  }
  return routes;
}

std::shared_ptr<Route> Routes::restore_route(Restorer& restorer, std::uint64_t number) {
  const records::Route& saved = restorer.saved.routes[number];
  check_record(saved.number == number && saved.kind <= static_cast<std::uint32_t>(RouteKind::inbox) &&
                   saved.state <= static_cast<std::uint32_t>(ChannelState::owner_gone),
               "channel");
  auto route = std::make_shared<Route>(static_cast<RouteKind>(saved.kind), saved.name, saved.serial, number,
                                       outbox_, recorder_);
  route->state = static_cast<ChannelState>(saved.state);
  route->sent = restorer.saved.tallies[number].sent;
  route->dropped = restorer.saved.tallies[number].dropped;
  route->end_charge = {restorer.limit_of(saved.finisher, Resource::kept_bytes), Bundle().weight()};
  route->has_untold_loss = saved.has_untold_loss;
  route->had_damaged_board = saved.had_damaged_board;
  route->owner = saved.owner;
  const auto owner = restorer.saved.handles.find(saved.owner);
  const bool is_owned = owner != restorer.saved.handles.end() && owner->second.route == number;
  check_record(
      is_owned || (saved.owner == HandleKey() && (route->kind != RouteKind::inbox || saved.state != 0)),
      "owner");
  if (route->kind == RouteKind::topic) return route;
  const bool owner_pays = route->kind == RouteKind::inbox;
  restore_queue(restorer, *route, saved.queue,
                owner_pays ? restorer.limit_of(saved.owner.first, Resource::subscribed_bytes) : nullptr);
  return route;
}

Queue& Routes::restore_queue(Restorer& restorer, Route& route, std::uint64_t number, SharedLimit subscriber) {
  const auto saved = restorer.saved.queues.extract(number);
  check_record(!saved.empty() && (subscriber || !saved.mapped().record.drops_oldest), "queue");
  const records::Queue& terms = saved.mapped().record;
  Queue& queue = add_queue(route, {terms.capacity, terms.drops_oldest, std::move(subscriber)}, number);
  queue.restore(restorer, saved.mapped());
  return queue;
}

}  // namespace tensorbus::core
