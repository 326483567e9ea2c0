#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <variant>

namespace tensorbus::daemon {

inline constexpr int exit_usage = 2;

struct Arguments {
  std::filesystem::path socket;
  std::uint64_t quota_bytes = 0;
  std::optional<std::uint64_t> device_quota_bytes;
  std::optional<std::uint64_t> client_memory_bytes;
  std::optional<gid_t> group;
  std::string metrics_address;
  std::string log_level = "info";
  std::optional<double> idle_seconds;
  bool on_demand = false;
  bool systemd = false;
  // One tensorbusd gives these to another.
  std::optional<int> manifest;
  std::optional<std::uint32_t> journal_to_read;
};

// From the command line, and else from TENSORBUS_* variables. If there is nothing to run, it prints why and
// returns the exit status.
std::variant<Arguments, int> read_arguments(int argc, char** argv);

}  // namespace tensorbus::daemon
