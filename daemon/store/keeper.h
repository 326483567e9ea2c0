#pragma once

#include <functional>

#include "daemon/store/inheritance.h"

namespace tensorbus::store {

// Stands in for systemd: runs the broker as a child, keeps its descriptors, and starts it again when it dies.
// It passes on SIGTERM, SIGINT and SIGHUP, and its own death ends the broker. Calls `on_ready` the first time
// that the broker serves. Returns the exit status, once the broker has stopped or cannot be started.
int keep_broker(const Program& program, const base::Fd& listener, const std::function<void()>& on_ready);

}  // namespace tensorbus::store
