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

struct Stats {
  std::uint64_t clients = 0;  ///< Connected processes, the caller among them.
  std::uint64_t names = 0;
  std::uint64_t storages = 0;        ///< Those that have been sent. The broker knows no others.
  std::uint64_t live_bytes = 0;      ///< The size of those storages. Meta ones count for nothing.
  std::uint64_t reserved_bytes = 0;  ///< What counts against the quota: also unsent storages and idle memory.
  std::uint64_t quota_bytes = 0;
  std::uint64_t segments = 0;
  std::uint64_t tickets = 0;
  std::vector<Holder>
      largest_holders;  ///< Up to ten, largest first. A storage counts for each of its holders.
};

struct NameInfo {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t storages = 0;
  std::uint64_t bytes = 0;  ///< Each storage counts once, and a meta one for nothing.
  bool readonly = false;
};

}  // namespace tensorbus
