#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "daemon/core/segments.h"
#include "daemon/server/listener.h"

namespace tensorbus::server {

struct Options {
  core::QuotaLimits quota;
  // Stop after this long with no client and nothing kept.
  std::optional<std::chrono::milliseconds> idle_exit;
};

// Runs the event loop until SIGTERM, SIGINT or the idle exit. Calls `on_ready` once it handles those signals.
void serve(Listener& listener, const Options& options, const std::function<void()>& on_ready);

}  // namespace tensorbus::server
