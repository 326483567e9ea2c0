#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <chrono>
#include <filesystem>
#include <string>

#include "base/fd.h"

namespace tensorbus::base {

// Throws invalid_argument for a path that a socket cannot have.
sockaddr_un socket_address(const std::filesystem::path& path);

// A short path that leads to what this descriptor is of.
std::filesystem::path path_of(int descriptor);

// The address of a socket at this path. One that is too long goes through a descriptor of its folder, and so
// works only in this process, and while this object lives. Throws Error.
struct ShortAddress {
  explicit ShortAddress(const std::filesystem::path& path);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  Fd folder;
  sockaddr_un address{};
};

// The path that a socket was bound to. Empty if it went through a descriptor.
std::filesystem::path bound_path(const Fd& socket);

// Close-on-exec, as every descriptor of tensorbus is.
Fd stream_socket();

// How long to wait for a listener whose backlog is full, as that of a stopped one may be for ever.
inline constexpr std::chrono::seconds connect_patience{10};

// Empty if nothing listens there. Throws for any other failure.
Fd connect_if_listening(const std::filesystem::path& path);

// Whether this is a socket whose SOL_SOCKET option has that value.
bool has_option(const Fd& file, int option, int value);
bool is_unix_stream(const Fd& file);

// Those of `events` that poll reports within the time, and any hang-up or error.
int poll_for(int descriptor, short events, std::chrono::milliseconds patience = {});

// Empty if the variable is not set.
std::string environment(const char* variable);

// $TENSORBUS_SOCKET. Empty if that is not set.
std::filesystem::path configured_socket_path();

// This user's, or this Slurm job's. Makes its directory, and throws permission_denied if anyone else can
// enter that.
std::filesystem::path default_socket_path();

// What tensorbusd exits with when another broker has the socket.
inline constexpr int exit_socket_taken = 3;

}  // namespace tensorbus::base
