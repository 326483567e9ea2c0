// How Channels saves and restores itself.
#include "daemon/core/channels.h"
#include "daemon/core/restorer.h"

namespace tensorbus::core {

void Channels::save(Recorder& recorder) const {
  // The calls of the blocked senders give `braked` again. Those of the receivers meet the loss that each
  // of the `damaged_inboxes` has.
  const auto& [handles, braked, damaged_inboxes] = state_;
  std::set<const Route*> reached;
  for (const auto& [key, handle] : handles) {
    reached.insert(handle.route.get());
    handle.save(recorder);
  }
  routes_.save(recorder, std::move(reached));
  boards_.save(recorder);
}

void Channels::restore(Restorer& restorer) {
  const std::map<std::uint64_t, std::shared_ptr<Route>> routes = routes_.restore(restorer);
  for (const auto& [key, saved] : restorer.saved.handles)
    restore_handle(restorer, saved, routes.at(saved.route));
  for (const auto& [receive, saved] : restorer.saved.leases) {
    const Handle* const holder = find({receive.peer, saved.handle});
    check_record(holder != nullptr && holder->route->kind == RouteKind::channel, "lease");
    holder->route->leases.restore(restorer, saved);
  }
  std::set<std::pair<std::uint64_t, PeerId>> members;
  for (const auto& [key, handle] : state_.handles) members.emplace(handle.route->number, key.first);
  for (const auto& [key, saved] : restorer.saved.taken_requests) {
    check_record(members.contains({saved.route, saved.worker}), "request");
    routes.at(saved.route)->taken.add(saved.call, {saved.worker, saved.is_cancelled});
  }
  for (const auto& [number, saved] : restorer.saved.boards) {
    check_record(routes.contains(saved.route), "board");
    restore_board(restorer, saved, *routes.at(saved.route));
  }
}

void Channels::restore_handle(Restorer& restorer, const records::Handle& saved,
                              const std::shared_ptr<Route>& route) {
  const HandleKey key{saved.peer, saved.id};
  const SharedLimit subscriber = restorer.limit_of(saved.peer, Resource::subscribed_bytes);
  check_record(subscriber != nullptr && (saved.inbox == 0 || route->kind == RouteKind::service), "handle");
  Queue* queue = route->kind != RouteKind::topic ? &route->queue() : nullptr;
  if (queue == nullptr && saved.queue != 0)
    queue = &routes_.restore_queue(restorer, *route, saved.queue, subscriber);
  Handle& handle = add_handle(key, {restorer.limit_of(saved.peer, Resource::handles), 1}, route, queue);
  if (saved.inbox != 0) make_caller(handle, saved.inbox);
  handle.sent = saved.sent;
  handle.limit = saved.limit;
  handle.highest_limit = saved.highest_limit;
  handle.has_received = saved.has_received && handle.may_receive();
  handle.watched = saved.watched && handle.may_receive();
  if (handle.watched) restorer.watched.push_back(key);
}

}  // namespace tensorbus::core
