#pragma once

#include <filesystem>
#include <memory>

#include "client/src/session/connection.h"

namespace tensorbus::detail {

// This process's one connection to the broker at this socket, under whatever path that was first reached.
// Null if nothing listens there.
std::shared_ptr<Connection> connection_to(const std::filesystem::path& socket) EXCLUDES(connection_lock);
// The same for the broker with this id. Null if there is none, or it is lost.
std::shared_ptr<Connection> connection_with(std::uint64_t broker_id) EXCLUDES(connection_lock);

}  // namespace tensorbus::detail
