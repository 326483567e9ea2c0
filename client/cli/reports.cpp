#include "client/cli/reports.h"

#include <pwd.h>

#include <fmt/format.h>

namespace tensorbus::cli {
namespace {

Json holders_as_json(const std::vector<Holder>& holders) {
  Json list = Json::array();
  for (const Holder& holder : holders)
    list.push_back({{"description", holder.description}, {"bytes", holder.bytes}});
  return list;
}

}  // namespace

void print_json(const Json& report, int indent) {
  fmt::print("{}\n", report.dump(indent > 0 ? indent : -1, ' ', true, Json::error_handler_t::replace));
}

Json as_json(const NameInfo& name) {
  return {{"name", name.name},
          {"kind", "value"},
          {"version", name.version},
          {"storages", name.storages},
          {"bytes", name.bytes},
          {"readonly", name.readonly},
          {"device_bytes", name.device_bytes},
          {"tag", name.tag ? Json(*name.tag) : Json()},
          {"cache", name.cache.empty() ? Json() : Json(name.cache)},
          {"evictable", name.evictable},
          {"in_use", name.in_use},
          {"idle_seconds", name.in_use ? 0 : std::chrono::duration<double>(name.idle).count()}};
}

Json as_json(const Stats& stats) {
  Json report{{"clients", stats.clients},
              {"names", stats.names},
              {"storages", stats.storages},
              {"segments", stats.segments},
              {"tickets", stats.tickets},
              {"live_bytes", stats.live_bytes},
              {"reserved_bytes", stats.reserved_bytes},
              {"quota_bytes", stats.quota_bytes},
              {"largest_holders", holders_as_json(stats.largest_holders)},
              {"devices", Json::array()}};
  for (const DeviceStats& device : stats.devices) {
    report["devices"].push_back({{"uuid", device.uuid},
                                 {"live_bytes", device.live_bytes},
                                 {"borrowed_bytes", device.borrowed_bytes},
                                 {"reserved_bytes", device.reserved_bytes},
                                 {"quota_bytes", device.quota_bytes},
                                 {"largest_holders", holders_as_json(device.largest_holders)}});
  }
  return report;
}

Json as_json(const ClientInfo& client) {
  return {{"description", client.description},
          {"label", client.label},
          {"pid", client.pid},
          {"uid", client.user},
          {"user", user_of(client)}};
}

Json summary_as_json(const RouteInfo& route) {
  return {{"name", route.name},         {"kind", to_string(route.kind)}, {"depth", route.depth},
          {"capacity", route.capacity}, {"handles", route.handles},      {"sent", route.sent},
          {"dropped", route.dropped}};
}

Json as_json(const RouteInfo& route) {
  Json report = summary_as_json(route);
  report.update({{"bytes", route.bytes}, {"ended", route.has_ended}, {"members", Json::array()}});
  for (const RouteMember& member : route.members) {
    report["members"]
        .emplace_back(as_json(member.client))
        .update({{"role", to_string(member.role)},
                 {"in_hand", member.in_hand},
                 {"waits_for_room", member.waits_for_room},
                 {"blocks", member.blocks}});
  }
  return report;
}

std::string user_of(const ClientInfo& client) {
  const passwd* const entry = getpwuid(client.user);  // NOLINT(concurrency-mt-unsafe): one thread asks.
  return entry != nullptr ? entry->pw_name : std::to_string(client.user);
}

std::string depth_of(const RouteInfo& route) {
  return fmt::format("{}/{}{}", route.depth, route.capacity, route.has_ended ? " ended" : "");
}

}  // namespace tensorbus::cli
