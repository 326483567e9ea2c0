#include "daemon/core/route_listing.h"

#include <algorithm>
#include <unordered_set>

namespace tensorbus::core {

std::uint64_t RouteListing::depth_of(const Queue& queue) const {
  const Board* const board = boards_.find(queue);
  return queue.values().size() + (board != nullptr ? board->admitted().values().size() : 0);
}

std::vector<RouteListing::Summary> RouteListing::summaries() const {
  std::vector<Summary> all;
  for (const std::shared_ptr<Route>& route : routes_.all()) {
    if (route->kind == RouteKind::inbox || route->state == ChannelState::deleted) continue;
    Summary& summary = all.emplace_back(Summary{route.get(), 0, 0, route->sent});
    if (route->queues.empty()) continue;
    const Queue& deepest = *std::ranges::max_element(
        route->queues, {}, [](const Queue& queue) { return queue.values().size(); });
    summary.depth = depth_of(deepest);
    summary.capacity = deepest.capacity();
    if (const Board* board = boards_.find(deepest)) summary.sent += board->values_sent();
  }
  return all;
}

std::vector<RouteListing::Member> RouteListing::members_of(const Route& route) const {
  std::vector<const Handle*> handles(route.senders.begin(), route.senders.end());
  handles.insert(handles.end(), route.subscribers.begin(), route.subscribers.end());
  std::ranges::sort(handles, {}, &Handle::key);
  std::set<const Handle*> blocked;
  for (const Route::BlockedSender& sender : route.blocked) blocked.insert(sender.handle);
  std::map<PeerId, std::uint64_t> requests;
  for (const auto& [call, taken] : route.taken.all()) ++requests[taken.worker];

  std::vector<Member> members;
  for (const Handle* handle : handles) {
    const RouteRole role = handle->role();
    const bool takes = handle->has_received || role == RouteRole::subscriber || role == RouteRole::worker;
    const bool blocks =
        takes && (handle->queue->room(handle->queued) == 0 ||
                  (role != RouteRole::subscriber && depth_of(*handle->queue) >= handle->queue->capacity()));
    const auto in_hand =
        role == RouteRole::worker
            ? std::exchange(requests[handle->key.first], 0)
            : static_cast<std::uint64_t>(std::ranges::distance(route.leases.of(handle->key)));
    members.push_back({handle->key.first, role, in_hand, blocked.contains(handle), blocks});
  }
  return members;
}

std::uint64_t RouteListing::bytes_of(const Route& route) const {
  std::unordered_set<const Storage*> seen;
  std::uint64_t bytes = 0;
  visit(route, [&](const Bundle& bundle) {
    for (const Hold& storage : bundle.holds)
      bytes += seen.insert(storage.get()).second ? storage->spec().real_bytes() : 0;
    return true;
  });
  return bytes;
}

void RouteListing::visit(const Route& route, const std::function<bool(const Bundle&)>& visitor) const {
  const auto visit_value = [&](const Queue::Entry& value) { return visitor(*value.bundle); };
  for (const Queue& queue : route.queues) {
    const Board* const board = boards_.find(queue);
    if (!std::ranges::all_of(queue.values(), visit_value) ||
        (board != nullptr && !std::ranges::all_of(board->admitted().values(), visit_value))) {
      return;
    }
  }
  for (const auto& [key, lease] : route.leases.all()) {
    if (!visit_value(lease.value)) return;
  }
}

void RouteListing::visit(const BundleVisitor& visitor) const {
  for (const std::shared_ptr<Route>& route : routes_.all()) {
    std::string keeper;
    visit(*route, [&](const Bundle& bundle) {
      if (keeper.empty()) keeper = route->describe();
      return visitor(keeper, bundle);
    });
  }
}

}  // namespace tensorbus::core
