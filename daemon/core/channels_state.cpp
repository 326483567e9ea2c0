// How Channels records and restores itself.
#include "daemon/core/channels.h"
#include "daemon/core/restorer.h"

namespace tensorbus::core {

void Channels::record(Recorder& recorder, const Route& route) const {
  // Queues and handles record themselves, and record_tally() has the two counts.
  const auto& [kind, name, serial, number, state, queues, senders, blocked, sent, dropped, end_charge,
               has_untold_loss, had_damaged_board] = route;
  recorder.add(records::Route{number, name, kind == Kind::topic, serial, static_cast<std::uint32_t>(state),
                              is_listed(route), kind == Kind::channel ? queues.front().number() : 0,
                              end_charge.payer(), has_untold_loss, had_damaged_board});
}

void Channels::record_tally(Recorder& recorder, const Route& route) {
  recorder.add(records::Tally{route.number, route.sent, route.dropped});
}

void Channels::record(Recorder& recorder, const Handle& handle, bool is_open) {
  // Opening the handle again gives `charge`, `queued` and `own_queue`.
  const auto& [key, route, queue, charge, queued, sent, limit, highest_limit, watched, own_queue] = handle;
  if (!is_open) return recorder.add(records::Handle{key.first, key.second});
  recorder.add(records::Handle{key.first, key.second, route->number, queue != nullptr ? queue->number() : 0,
                               sent, limit, highest_limit, watched});
}

void Channels::record(Recorder& recorder, const ChannelEnd& end) {
  const auto& [name, serial, state] = end;
  recorder.add(records::End{name, serial, static_cast<std::uint32_t>(state)});
}

void Channels::save(Recorder& recorder) const {
  // The calls of the blocked senders give `braked` again.
  const auto& [routes, handles, braked, recent_ends, last_serial] = state_;
  recorder.add(records::Counters{.last_serial = last_serial});
  for (const ChannelEnd& end : recent_ends) record(recorder, end);
  // A channel that has been deleted is no longer listed, but its handles still reach it.
  std::set<const Route*> reached;
  for (const auto& [key, route] : routes) reached.insert(route.get());
  for (const auto& [key, handle] : handles) {
    reached.insert(handle.route.get());
    record(recorder, handle);
  }
  for (const Route* route : reached) {
    record(recorder, *route);
    record_tally(recorder, *route);
    for (const Queue& queue : route->queues) queue.save(recorder);
  }
  boards_.save(recorder);
}

void Channels::restore(Restorer& restorer) {
  state_.last_serial = restorer.saved.counters.last_serial;
  for (const records::End& saved : restorer.saved.ends) {
    check_record(saved.state != 0 && saved.state <= static_cast<std::uint32_t>(ChannelState::deleted),
                 "end of a channel");
    remember({saved.name, saved.serial, static_cast<ChannelState>(saved.state)});
  }
  std::map<std::uint64_t, std::shared_ptr<Route>> routes;
  for (const auto& [number, saved] : restorer.saved.routes) {
    if (saved.is_listed) routes.emplace(number, restore_route(restorer, number));
  }
  for (const auto& [key, saved] : restorer.saved.handles) {
    std::shared_ptr<Route>& route = routes[saved.route];
    if (!route) route = restore_route(restorer, saved.route);
    restore_handle(restorer, saved, route);
  }
  for (const auto& [number, saved] : restorer.saved.boards) {
    check_record(routes.contains(saved.route), "board");
    restore_board(restorer, saved, *routes.at(saved.route));
  }
}

std::shared_ptr<Channels::Route> Channels::restore_route(Restorer& restorer, std::uint64_t number) {
  const records::Route& saved = restorer.saved.routes[number];
  check_record(saved.number == number &&
                   saved.state <= static_cast<std::uint32_t>(saved.is_topic ? ChannelState::open
                                                                            : ChannelState::deleted),
               "channel");
  auto route = std::make_shared<Route>(
      Route{.kind = saved.is_topic ? Kind::topic : Kind::channel,
            .name = saved.name,
            .serial = saved.serial,
            .number = number,
            .state = static_cast<ChannelState>(saved.state),
            .sent = restorer.saved.tallies[number].sent,
            .dropped = restorer.saved.tallies[number].dropped,
            .end_charge = {restorer.limit_of(saved.finisher, Resource::kept_bytes), Bundle().weight()},
            .has_untold_loss = saved.has_untold_loss,
            .had_damaged_board = saved.had_damaged_board});
  if (!saved.is_topic) restore_queue(restorer, *route, saved.queue, nullptr);
  if (saved.is_listed)
    check_record(state_.routes.emplace(std::pair(route->kind, route->name), route).second, "channel");
  return route;
}

Queue& Channels::restore_queue(Restorer& restorer, Route& route, std::uint64_t number,
                               SharedLimit subscriber) {
  const auto saved = restorer.saved.queues.extract(number);
  check_record(!saved.empty() && (subscriber || !saved.mapped().record.drops_oldest), "queue");
  const records::Queue& terms = saved.mapped().record;
  Queue& queue = route.queues.emplace_back(number, terms.capacity, terms.drops_oldest, std::move(subscriber),
                                           storages_, outbox_, recorder_);
  queue.restore(restorer, saved.mapped());
  return queue;
}

void Channels::restore_handle(Restorer& restorer, const records::Handle& saved,
                              const std::shared_ptr<Route>& route) {
  const HandleKey key{saved.peer, saved.id};
  const SharedLimit subscriber = restorer.limit_of(saved.peer, Resource::subscribed_bytes);
  check_record(subscriber != nullptr, "handle");
  Queue* queue = route->kind == Kind::channel ? &route->queues.front() : nullptr;
  if (queue == nullptr && saved.queue != 0) queue = &restore_queue(restorer, *route, saved.queue, subscriber);
  Handle& handle = add_handle(key, {restorer.limit_of(saved.peer, Resource::handles), 1}, route, queue);
  handle.sent = saved.sent;
  handle.limit = saved.limit;
  handle.highest_limit = saved.highest_limit;
  handle.watched = saved.watched && queue != nullptr;
  if (handle.watched) restorer.watched.push_back(key);
}

}  // namespace tensorbus::core
