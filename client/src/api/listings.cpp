#include <tensorbus/bus.h>

#include "client/src/api/bus_state.h"
#include "proto/names.h"

namespace tensorbus {
namespace {

std::vector<Holder> read_holders(const google::protobuf::RepeatedPtrField<wire::Holder>& list) {
  std::vector<Holder> holders;
  for (const wire::Holder& holder : list) holders.push_back({holder.description(), holder.bytes()});
  return holders;
}

ClientInfo read_client(const wire::Holder& client) {
  return {client.description(), client.bytes(), client.label(), client.pid(), client.user()};
}

std::vector<RouteInfo> read_routes(const google::protobuf::RepeatedPtrField<wire::RouteInfo>& list) {
  std::vector<RouteInfo> routes;
  for (const wire::RouteInfo& route : list) {
    routes.push_back({route.name(), static_cast<RouteKind>(route.kind()), route.serial(), route.depth(),
                      route.capacity(), route.handles(), route.sent(), route.dropped(), route.bytes(),
                      route.has_ended()});
    for (const wire::RouteMember& member : route.members()) {
      routes.back().members.push_back({read_client(member.client()), static_cast<RouteRole>(member.role()),
                                       member.in_hand(), member.waits_for_room(), member.blocks()});
    }
  }
  return routes;
}

}  // namespace

Stats Bus::stats() {
  wire::Request request;
  request.mutable_stats();
  const wire::Stats stats = state_->call(request).stats();
  std::vector<DeviceStats> devices;
  for (const wire::DeviceStats& device : stats.devices()) {
    devices.push_back({proto::describe_device(proto::read_id(device.device())), device.live_bytes(),
                       device.borrowed_bytes(), device.reserved_bytes(), device.quota_bytes(),
                       read_holders(device.largest_holders())});
  }
  return {stats.clients(),    stats.names(),          stats.storages(),
          stats.live_bytes(), stats.reserved_bytes(), stats.quota_bytes(),
          stats.segments(),   stats.tickets(),        read_holders(stats.largest_holders()),
          std::move(devices)};
}

Activity Bus::activity() {
  wire::Request request;
  request.mutable_activity();
  const wire::Activity activity = state_->call(request).activity();
  std::vector<ClientInfo> clients;
  for (const wire::Holder& client : activity.clients()) clients.push_back(read_client(client));
  return {read_routes(activity.routes()), std::move(clients), activity.crashes(),
          activity.descriptor_limit()};
}

std::vector<RouteInfo> Bus::routes(std::optional<std::string_view> name) {
  wire::Request request;
  request.set_list_routes(name ? proto::checked_name(*name) : "");
  return read_routes(state_->call(request).routes());
}

void Bus::delete_route(RouteKind kind, std::string_view name) {
  wire::Request request;
  request.mutable_delete_route()->set_kind(static_cast<std::uint32_t>(kind));
  request.mutable_delete_route()->set_name(proto::checked_name(name));
  state_->call(request);
}

std::vector<std::vector<std::string>> Bus::holders(const std::vector<Storage>& storages) {
  wire::Request request;
  std::string& table = *request.mutable_list_holders();
  for (const Storage& storage : storages) {
    const detail::StorageState* known = detail::Access::state(storage)->as_first_sent();
    proto::append_storage(table, {known != nullptr ? known->spec.id : proto::StorageId()});
  }
  if (table.size() > max_value_bytes || storages.size() > max_value_items) {
    throw base::invalid("cannot list the holders of {} storages at once", storages.size());
  }
  const wire::Reply reply = state_->call(request);
  std::vector<std::vector<std::string>> holders(storages.size());
  for (const wire::Holder& holder : reply.holders()) {
    for (const std::uint32_t index : holder.storages()) holders.at(index).push_back(holder.description());
  }
  return holders;
}

}  // namespace tensorbus
