#pragma once

#include <filesystem>
#include <functional>
#include <memory>

// All of this process's connections: one for each broker, and each told of every fork.
namespace tensorbus::detail {

class Connection;

// The connection to the broker at this socket, under whatever path it was first reached.
// Null if nothing listens there.
std::shared_ptr<Connection> connection_to(const std::filesystem::path& socket);

// Runs `close_socket` where no fork can come between it and the removal.
void unregister_connection(Connection& connection, const std::function<void()>& close_socket);

}  // namespace tensorbus::detail
