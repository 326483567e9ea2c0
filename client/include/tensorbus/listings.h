#pragma once

#include <cstdint>
#include <string>
#include <vector>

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

struct NameInfo {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t storages = 0;
  std::uint64_t bytes = 0;  ///< Of its cpu storages, each counted once.
  bool readonly = false;
  std::uint64_t device_bytes = 0;  ///< Of its cuda storages.
};

}  // namespace tensorbus
