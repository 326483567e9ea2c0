#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tensorbus/routes.h>

namespace tensorbus {

/// Something that keeps memory in use.
struct Holder {
  std::string description;  ///< For people, and safe to print: `name "model"`, `pid 4312 "train"`.
  std::uint64_t bytes = 0;
};

/// One GPU's memory. The fields mean what they do in Stats.
struct DeviceStats {
  std::string uuid;
  std::uint64_t live_bytes = 0;
  std::uint64_t borrowed_bytes = 0;  ///< Of borrowed storages, which count neither as live nor as reserved.
  std::uint64_t reserved_bytes = 0;
  std::uint64_t quota_bytes = 0;
  std::vector<Holder> largest_holders;
};

/// Sizes are of the host's memory. Counts are of all kinds.
struct Stats {
  std::uint64_t clients = 0;  ///< Connected processes, the caller among them.
  std::uint64_t names = 0;
  std::uint64_t storages = 0;        ///< Those that have been sent. The broker knows no others.
  std::uint64_t live_bytes = 0;      ///< The size of those storages.
  std::uint64_t reserved_bytes = 0;  ///< What counts against the quota: also unsent storages and idle memory.
  std::uint64_t quota_bytes = 0;
  std::uint64_t segments = 0;
  std::uint64_t tickets = 0;
  std::vector<Holder>
      largest_holders;  ///< Up to ten, largest first. A storage counts for each of its holders.
  std::vector<DeviceStats> devices{};  ///< The GPUs that have been used.
};

struct ClientInfo {
  std::string description;  ///< As a Holder's.
  std::uint64_t bytes = 0;  ///< That it holds, on all devices. Only Activity has this.
  std::string label{};      ///< Any bytes that the client chose.
  std::uint32_t pid = 0;    ///< As the client sees it, in its own namespace.
  std::uint32_t user = 0;   ///< As the broker sees it.
};

/// A handle to a route.
struct RouteMember {
  ClientInfo client;
  RouteRole role = RouteRole::member;
  std::uint64_t in_hand = 0;  ///< Its leases, or the requests that it has.
  bool waits_for_room = false;
  bool blocks = false;  ///< Its queue is full, and it is one of those that take from that.
};

/// A channel, a topic or a service.
struct RouteInfo {
  std::string name;
  RouteKind kind = RouteKind::channel;
  std::uint64_t serial = 0;  ///< Tells it from an earlier one of the same name.
  /// Queued values. This and the capacity are those of a topic's fullest subscription.
  std::uint64_t depth = 0;
  std::uint64_t capacity = 0;
  std::uint64_t handles = 0;
  std::uint64_t sent = 0;
  std::uint64_t dropped = 0;
  /// Of the storages that it keeps. Only Bus::routes() has this and the rest.
  std::uint64_t bytes = 0;
  bool has_ended = false;
  std::vector<RouteMember> members{};
};

/// What an operator watches, beside Stats.
struct Activity {
  std::vector<RouteInfo> routes;       ///< Up to 1,000, deepest first.
  std::vector<ClientInfo> clients;     ///< Up to 1,000, by what they hold on all devices, largest first.
  std::uint64_t crashes = 0;           ///< Of the broker, since its last full stop.
  std::uint64_t descriptor_limit = 0;  ///< The broker's. Each client and each segment takes a descriptor.
};

struct NameInfo {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t storages = 0;
  std::uint64_t bytes = 0;  ///< Of its cpu storages, each counted once.
  bool readonly = false;
  std::uint64_t device_bytes = 0;  ///< Of its cuda storages.
  /// These three are as in PutOptions.
  std::optional<std::string> tag{};
  std::string cache{};
  bool evictable = false;
  /// Whether anything but a name holds one of its storages. Only Bus::names() has this.
  bool in_use = false;
  /// Since it was last put or got or, if it is readonly, since a process let go of it.
  std::chrono::milliseconds idle{};
};

}  // namespace tensorbus
