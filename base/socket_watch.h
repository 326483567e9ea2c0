#pragma once

#include <cstdint>
#include <optional>

#include "base/fd.h"

// Looks at a Unix socket by its inode, with no descriptor of it, and so without keeping it open.
namespace tensorbus::base {

// It sees the sockets of this process's network namespace, in whichever process it is used. Throws Error.
Fd open_socket_watch();
bool is_socket_watch(const Fd& file);

struct SocketFacts {
  std::uint32_t peer = 0;  // Its inode, or 0 if that has closed.
  bool has_name = false;
};

// Nothing if no process has that socket. Throws Error if the kernel does not say.
std::optional<SocketFacts> look_at_socket(const Fd& watch, std::uint32_t inode);

}  // namespace tensorbus::base
