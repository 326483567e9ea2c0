#include <algorithm>

#include "base/errors.h"
#include "base/system_limits.h"
#include "daemon/core/named_holds.h"
#include "daemon/server/handlers.h"
#include "proto/bundle.h"

namespace tensorbus::server {
namespace {

using Summary = core::RouteListing::Summary;

void write_holders(google::protobuf::RepeatedPtrField<wire::Holder>& list,
                   const std::vector<core::Registry::Holder>& holders) {
  for (const core::Registry::Holder& holder : holders) {
    wire::Holder& entry = *list.Add();
    entry.set_description(holder.description);
    entry.set_bytes(holder.bytes);
    entry.mutable_storages()->Add(holder.storages.begin(), holder.storages.end());
  }
}

void write_client(wire::Holder& entry, const core::Peers::Peer& peer) {
  entry.set_description(peer.description);
  entry.set_label(peer.label);
  entry.set_pid(peer.pid);
  entry.set_user(peer.user);
}

void write_route(wire::RouteInfo& entry, const Summary& summary) {
  const core::Route& route = *summary.route;
  entry.set_name(route.name);
  entry.set_kind(static_cast<std::uint32_t>(route.kind));
  entry.set_serial(route.serial);
  entry.set_depth(summary.depth);
  entry.set_capacity(summary.capacity);
  entry.set_handles(route.handle_count());
  entry.set_sent(summary.sent);
  entry.set_dropped(route.dropped);
}

void write_name(wire::NameInfo& entry, const core::Names::Info& info, core::Time now) {
  const auto& [bundle, readonly, tag, evictable, cache] = *info.stored;
  entry.set_name(info.name);
  entry.set_version(info.version);
  entry.set_readonly(readonly);
  if (tag) entry.set_tag(*tag);
  entry.set_cache(cache);
  entry.set_evictable(evictable);
  const auto idle = std::chrono::floor<std::chrono::milliseconds>(now - std::min(now, info.last_used));
  entry.set_idle_ms(static_cast<std::uint64_t>(idle.count()));
  if (!bundle) return;
  entry.set_storages(bundle->holds.size());
  entry.set_bytes(bundle->bytes_of(StorageKind::cpu));
  entry.set_device_bytes(bundle->bytes_of(StorageKind::cuda));
}

void reply_if_it_fits(const RequestContext& context, wire::Event& event) {
  if (event.ByteSizeLong() > max_value_bytes) {
    throw base::error(ErrorCode::unavailable, "the listing is too large to send");
  }
  context.broker.events.reply(context.call, event);
}

}  // namespace

wire::Stats totals_of(core::Registry& registry) {
  registry.channels().boards().audit_all();
  wire::Stats stats;
  stats.set_clients(registry.peer_count());
  stats.set_names(registry.names().count());
  stats.set_storages(registry.storages().count());
  stats.set_live_bytes(registry.storages().usage(proto::host).live_bytes);
  stats.set_reserved_bytes(registry.segments().quota().used);
  stats.set_quota_bytes(registry.segments().quota().limit);
  stats.set_segments(registry.segments().count());
  stats.set_tickets(registry.tickets().count());
  for (const auto& [device, quota] : registry.segments().quotas()) {
    if (device == proto::host) continue;
    wire::DeviceStats& entry = *stats.add_devices();
    proto::write_id(*entry.mutable_device(), device);
    entry.set_live_bytes(registry.storages().usage(device).live_bytes);
    entry.set_borrowed_bytes(registry.storages().usage(device).borrowed_bytes);
    entry.set_reserved_bytes(quota.used);
    entry.set_quota_bytes(quota.limit);
  }
  return stats;
}

wire::Activity activity_of(BrokerState& broker) {
  constexpr std::size_t most_listed = 1000;
  broker.registry.channels().boards().audit_all();
  wire::Activity activity;
  std::vector<Summary> routes = broker.registry.channels().listing().summaries();
  std::ranges::sort(routes, std::greater<>(), [](const Summary& summary) {
    return std::tuple(summary.depth, summary.sent, ~summary.route->serial);
  });
  for (const Summary& route : std::span(routes).first(std::min(routes.size(), most_listed)))
    write_route(*activity.add_routes(), route);
  for (const core::Registry::Holder& holder : broker.registry.largest_peers(most_listed)) {
    wire::Holder& client = *activity.add_clients();
    write_client(client, broker.registry.peers().at(holder.peer));
    client.set_bytes(holder.bytes);
  }
  activity.set_crashes(broker.crashes);
  activity.set_descriptor_limit(base::descriptor_limit());
  return activity;
}

void report_stats(const RequestContext& context) {
  constexpr std::size_t most_holders = 10;
  core::Registry& registry = context.registry();
  wire::Event event;
  wire::Stats& stats = *event.mutable_reply()->mutable_stats() = totals_of(registry);
  write_holders(*stats.mutable_largest_holders(), registry.largest_holders(proto::host, most_holders));
  for (wire::DeviceStats& entry : *stats.mutable_devices()) {
    write_holders(*entry.mutable_largest_holders(),
                  registry.largest_holders(proto::read_id(entry.device()), most_holders));
  }
  context.broker.events.reply(context.call, event);
}

void report_activity(const RequestContext& context) {
  wire::Event event;
  *event.mutable_reply()->mutable_activity() = activity_of(context.broker);
  context.broker.events.reply(context.call, event);
}

void list_names(const RequestContext& context) {
  context.registry().channels().boards().audit_all();
  context.registry().names().advance(context.now);
  const std::vector<core::Names::Info> names = context.registry().names().list();
  core::NamedHolds holds;
  for (const core::Names::Info& info : names) holds.add(*info.stored->bundle);
  wire::Event event;
  for (const core::Names::Info& info : names) {
    wire::NameInfo& entry = *event.mutable_reply()->add_names();
    write_name(entry, info, context.now);
    entry.set_in_use(holds.is_in_use(*info.stored->bundle));
  }
  reply_if_it_fits(context, event);
}

void describe_name(const RequestContext& context, const std::string& name) {
  wire::Event event;
  if (const std::optional<core::Names::Info> info = context.registry().names().find(name))
    write_name(*event.mutable_reply()->add_names(), *info, context.now);
  context.broker.events.reply(context.call, event);
}

void list_routes(const RequestContext& context, const std::string& name) {
  core::Registry& registry = context.registry();
  registry.channels().boards().audit_all();
  const core::RouteListing listing = registry.channels().listing();
  wire::Event event;
  for (const Summary& summary : listing.summaries()) {
    const core::Route& route = *summary.route;
    if (!name.empty() && route.name != name) continue;
    wire::RouteInfo& entry = *event.mutable_reply()->add_routes();
    write_route(entry, summary);
    entry.set_bytes(listing.bytes_of(route));
    entry.set_has_ended(route.state != core::ChannelState::open);
    for (const auto& [peer, role, in_hand, waits_for_room, blocks] : listing.members_of(route)) {
      wire::RouteMember& member = *entry.add_members();
      write_client(*member.mutable_client(), registry.peers().at(peer));
      member.set_role(static_cast<std::uint32_t>(role));
      member.set_in_hand(in_hand);
      member.set_waits_for_room(waits_for_room);
      member.set_blocks(blocks);
    }
  }
  reply_if_it_fits(context, event);
}

void list_holders(const RequestContext& context, const std::string& storages) {
  context.registry().channels().boards().audit_all();
  wire::Event event;
  write_holders(*event.mutable_reply()->mutable_holders(),
                context.registry().other_holders(context.call.peer, proto::read_storages(storages)));
  reply_if_it_fits(context, event);
}

}  // namespace tensorbus::server
