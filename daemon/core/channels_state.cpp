// How Channels saves and restores itself.
#include "daemon/core/channels.h"
#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"

namespace tensorbus::core {

void Channels::save(Saver& saver) const {
  // The calls of the blocked senders give `braked` again.
  const auto& [routes, handles, braked, recent_ends, last_serial] = state_;
  saver.counters().set_last_serial(last_serial);
  for (const ChannelEnd& end : recent_ends) saver.write(record_of(end));
  for (const auto& [key, route] : routes) {
    if (route->state != ChannelState::open) saver.write(record_of(route->as_end()));
  }
  if (!saver.is_upgrade()) return;
  // A channel that has been deleted is no longer listed, but its handles still reach it.
  std::map<const Route*, bool> is_listed;
  for (const auto& [key, route] : routes) is_listed.emplace(route.get(), true);
  for (const auto& [key, handle] : handles) is_listed.emplace(handle.route.get(), false);
  for (const auto& [route, listed] : is_listed) save_route(saver, *route, listed);
}

void Channels::save_route(Saver& saver, const Route& route, bool is_listed) {
  const auto& [kind, name, serial, state, queues, handles, blocked, sent, dropped, end_charge,
               has_default_capacity, lost_values] = route;
  journal::Record record;
  journal::Route& saved = *record.mutable_route();
  saved.set_is_topic(kind == Kind::topic);
  saved.set_name(name);
  saved.set_serial(serial);
  saved.set_state(static_cast<std::uint32_t>(state));
  saved.set_sent(sent);
  saved.set_dropped(dropped);
  saved.set_finisher(end_charge.payer());
  saved.set_has_default_capacity(has_default_capacity);
  saved.set_lost_values(lost_values);
  saved.set_is_listed(is_listed);
  std::map<const Queue*, std::uint64_t> indexes;
  for (const Queue& queue : queues) {
    indexes.emplace(&queue, saved.queues_size());
    queue.save(saver, *saved.add_queues());
  }
  for (const Handle* handle : handles) {
    // Opening the handle again gives `charge` and `queued`.
    const auto& [key, its_route, queue, charge, queued, its_sent, limit, highest_limit, watched,
                 must_hear_of_loss] = *handle;
    journal::Route::Handle& entry = *saved.add_handles();
    entry.set_peer(key.first);
    entry.set_id(key.second);
    if (queue != nullptr) entry.set_queue(indexes.at(queue));
    entry.set_sent(its_sent);
    entry.set_limit(limit);
    entry.set_highest_limit(highest_limit);
    entry.set_watched(watched);
    entry.set_was_told_readable(watched && queue != nullptr && !queue->is_armed(key));
    entry.set_must_hear_of_loss(must_hear_of_loss);
  }
  saver.write(record);
}

void Channels::restore(Restorer& restorer) {
  const journal::Start& counters = restorer.saved.counters;
  state_.last_serial = restorer.is_upgrade ? counters.last_serial() : counters.crashes() * serials_in_a_life;
  for (const journal::Record& record : restorer.handed_over(journal::Record::kRoute))
    restore_route(restorer, record.route());
  for (const auto& [serial, saved] : restorer.saved.ends) {
    check_record(saved.state() != 0 && saved.state() <= static_cast<std::uint32_t>(ChannelState::deleted),
                 "end of a channel");
    restore_end({saved.name(), serial, static_cast<ChannelState>(saved.state()), saved.capacity()});
  }
}

void Channels::restore_route(Restorer& restorer, const journal::Route& saved) {
  check_record(saved.state() <= static_cast<std::uint32_t>(ChannelState::deleted) &&
                   (saved.is_topic() ? saved.state() == 0 && saved.queues_size() <= saved.handles_size()
                                     : saved.queues_size() == 1),
               "channel");
  const auto route = std::make_shared<Route>(
      Route{.kind = saved.is_topic() ? Kind::topic : Kind::channel,
            .name = saved.name(),
            .serial = saved.serial(),
            .state = static_cast<ChannelState>(saved.state()),
            .sent = saved.sent(),
            .dropped = saved.dropped(),
            .end_charge = {restorer.limit_of(saved.finisher(), Resource::kept_bytes), Bundle().weight()},
            .has_default_capacity = saved.has_default_capacity(),
            .lost_values = saved.lost_values()});
  if (saved.is_listed()) state_.routes.emplace(std::pair(route->kind, route->name), route);

  std::vector<Queue*> queues;
  for (const journal::Route::Queue& entry : saved.queues()) {
    const SharedLimit subscriber = restorer.limit_of(entry.subscriber(), Resource::subscribed_bytes);
    check_record(saved.is_topic() == (subscriber != nullptr) && (subscriber || !entry.drops_oldest()),
                 "queue");
    queues.push_back(
        &route->queues.emplace_back(entry.capacity(), entry.drops_oldest(), subscriber, storages_, outbox_));
    queues.back()->restore(restorer, entry);
  }
  for (const journal::Route::Handle& entry : saved.handles()) {
    const HandleKey key{entry.peer(), entry.id()};
    const bool has_its_queue = entry.queue() < queues.size() && queues[entry.queue()] != nullptr;
    check_record(
        restorer.connected.contains(entry.peer()) && (entry.has_queue() ? has_its_queue : saved.is_topic()),
        "handle");
    Queue* const queue = entry.has_queue() ? queues[entry.queue()] : nullptr;
    // A subscriber's queue is its own.
    if (queue != nullptr && saved.is_topic()) queues[entry.queue()] = nullptr;
    Handle& handle = add_handle(key, admit(key), route, queue);
    handle.sent = entry.sent();
    handle.limit = entry.limit();
    handle.highest_limit = entry.highest_limit();
    handle.watched = entry.watched();
    handle.must_hear_of_loss = entry.must_hear_of_loss();
    if (entry.watched() && !entry.was_told_readable()) restorer.watched.push_back(key);
  }
}

void Channels::restore_end(const ChannelEnd& end) {
  const std::pair key(Kind::channel, end.name);
  const auto listed = state_.routes.find(key);
  if (listed != state_.routes.end() && listed->second->serial == end.serial) return;
  if (end.state != ChannelState::finished) return remember(end);
  if (listed != state_.routes.end()) return;
  // A crash has lost its values, and its sender may have gone. Without the end, a receiver that came later
  // would wait for ever.
  auto route = std::make_shared<Route>(Route{key.first, end.name, end.serial, end.state});
  route->queues.emplace_back(end.capacity, false, nullptr, storages_, outbox_);
  route->lost_values = true;
  state_.routes.emplace(key, std::move(route));
}

}  // namespace tensorbus::core
