#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "daemon/core/boards.h"
#include "daemon/store/inheritance.h"

namespace tensorbus::server {

struct Options {
  core::QuotaLimits quota;
  core::ClientLimits client_limits;
  std::optional<gid_t> group;
  // Stop after this long with no client and nothing kept.
  std::optional<std::chrono::milliseconds> idle_exit;
  std::string metrics_address;     // Empty for none.
  core::LaneOptions lanes{};       // But for their files.
  std::filesystem::path socket{};  // Where the listener is.
};

// Goes on from what the inheritance has, until SIGTERM, SIGINT or the idle exit, or until no client has it or
// can reach it. On SIGHUP it becomes `program`.
void serve(const Options& options, store::Inheritance inheritance, store::Program program);

}  // namespace tensorbus::server
