// ls, show and rm, which take values and routes alike.
#include <algorithm>

#include <fmt/ranges.h>

#include "base/errors.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/reports.h"

namespace tensorbus::cli {
namespace {

using base::describe_bytes;

std::vector<RouteInfo> routes_of(Bus& bus, std::string_view kind, std::optional<std::string_view> name) {
  if (kind == "value") return {};
  std::vector<RouteInfo> routes = bus.routes(name);
  std::erase_if(routes,
                [&](const RouteInfo& route) { return !kind.empty() && to_string(route.kind) != kind; });
  return routes;
}

// The first few of the clients whose handles `is_meant` picks.
template <typename Predicate>
std::string clients_of(const RouteInfo& route, const Predicate& is_meant) {
  constexpr std::size_t most_named = 3;
  std::vector<std::string> clients;
  for (const RouteMember& member : route.members) {
    if (is_meant(member) && (clients.empty() || clients.back() != member.client.description))
      clients.push_back(member.client.description);
  }
  if (clients.size() > most_named + 1) {
    clients[most_named] = fmt::format("and {} more", clients.size() - most_named);
    clients.resize(most_named + 1);
  }
  return clients.empty() ? "nobody" : fmt::format("{}", fmt::join(clients, ", "));
}

std::string last_use_of(const NameInfo& name) {
  using namespace std::chrono_literals;
  if (name.in_use) return "in use";
  if (name.idle < 2min) return fmt::format("{} s ago", name.idle / 1s);
  if (name.idle < 2h) return fmt::format("{} min ago", name.idle / 1min);
  return name.idle < 48h ? fmt::format("{} h ago", name.idle / 1h)
                         : fmt::format("{} days ago", name.idle / 24h);
}

void print_names(const std::vector<NameInfo>& names) {
  std::vector<Row> rows{
      {"NAME", "VERSION", "STORAGES", "SIZE", "ACCESS", "EVICTABLE", "LAST USED", "ON GPUS"}};
  for (const NameInfo& info : names) {
    rows.push_back({printable(info.name), std::to_string(info.version), std::to_string(info.storages),
                    describe_bytes(info.bytes), info.readonly ? "readonly" : "writable",
                    info.evictable ? "yes" : "no", last_use_of(info), describe_bytes(info.device_bytes)});
  }
  const bool uses_gpus =
      std::ranges::any_of(names, [](const NameInfo& info) { return info.device_bytes > 0; });
  for (Row& row : rows) row.resize(row.size() - (uses_gpus ? 0 : 1));
  print_table(rows);
}

void print_routes(const std::vector<RouteInfo>& routes) {
  std::vector<Row> rows{{"NAME", "KIND", "DEPTH", "SIZE", "OPEN IN", "BLOCKED BY"}};
  for (const RouteInfo& route : routes) {
    rows.push_back({printable(route.name), std::string(to_string(route.kind)), depth_of(route),
                    describe_bytes(route.bytes),
                    clients_of(route, [](const RouteMember& /*any*/) { return true; }),
                    clients_of(route, [](const RouteMember& member) { return member.blocks; })});
  }
  print_table(rows);
}

void print_route(const RouteInfo& route) {
  print_table({{"name", printable(route.name)},
               {"kind", std::string(to_string(route.kind))},
               {"depth", depth_of(route)},
               {"size", describe_bytes(route.bytes)},
               {"sent", std::to_string(route.sent)},
               {"dropped", std::to_string(route.dropped)}});
  std::vector<Row> rows{{}, {"OPEN IN", "USER", "ROLE", "IN HAND", "STATE"}};
  for (const RouteMember& member : route.members) {
    std::string state = member.waits_for_room ? "waits for room" : "";
    if (member.blocks) state = "blocks the senders";
    rows.push_back({member.client.description, printable(user_of(member.client)),
                    std::string(to_string(member.role)), std::to_string(member.in_hand), state});
  }
  if (!route.members.empty()) print_table(rows);
}

// A value comes first, and otherwise the name must be of one kind.
void act_on(Bus& bus, const std::string& name, std::string_view kind, const std::function<void()>& on_value,
            const std::function<void(const RouteInfo&)>& on_route) {
  try {
    if (kind.empty() || kind == "value") return on_value();
  } catch (const Error& failure) {
    if (failure.code() != ErrorCode::not_found || !kind.empty()) throw;
  }
  const std::vector<RouteInfo> routes = routes_of(bus, kind, name);
  if (routes.empty()) {
    throw base::error(ErrorCode::not_found, "there is no {} named {}",
                      kind.empty() ? "value, channel, topic or service" : kind, base::quote(name));
  }
  for (const RouteInfo& other : routes) {
    if (other.kind == routes.front().kind) continue;
    throw base::invalid("{} is both a {} and a {}. Choose one with --kind.", base::quote(name),
                        to_string(routes.front().kind), to_string(other.kind));
  }
  on_route(routes.front());
}

}  // namespace

void list(Bus bus, std::string_view kind, Format format) {
  const bool has_names = kind.empty() || kind == "value";
  const std::vector<NameInfo> names = has_names ? bus.names() : std::vector<NameInfo>();
  const std::vector<RouteInfo> routes = routes_of(bus, kind, std::nullopt);
  if (format == Format::json) {
    Json entries = Json::array();
    for (const NameInfo& info : names) entries.push_back(as_json(info));
    for (const RouteInfo& route : routes) entries.push_back(as_json(route));
    return print_json(entries);
  }
  if (!names.empty() || (has_names && routes.empty())) print_names(names);
  if (!names.empty() && !routes.empty()) fmt::print("\n");
  if (!routes.empty() || !has_names) print_routes(routes);
}

void show(Bus bus, const std::string& name, std::string_view kind, Format format) {
  act_on(
      bus, name, kind, [&] { show_value(bus, name, format); },
      [&](const RouteInfo& route) {
        format == Format::json ? print_json(as_json(route)) : print_route(route);
      });
}

void remove(Bus bus, const std::string& name, std::string_view kind) {
  act_on(
      bus, name, kind, [&] { bus.delete_name(name); },
      [&](const RouteInfo& route) { bus.delete_route(route.kind, name); });
}

}  // namespace tensorbus::cli
