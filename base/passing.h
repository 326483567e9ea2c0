#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <deque>
#include <span>
#include <string_view>

#include "base/fd.h"

// Bytes with descriptors, over a Unix socket. All calls return and set errno as the system's do.
namespace tensorbus::base {

// The kernel counts all of a user's unread descriptors against one limit, so a peer that never reads
// could otherwise stop descriptors from reaching anyone.
inline constexpr std::size_t most_unread_descriptors = 8;

// `descriptor` may be null. It raises no SIGPIPE.
ssize_t send_with(int socket, std::string_view bytes, const Fd* descriptor, int flags);

// It does not wait. A descriptor that this process had no room for is added as an empty one.
ssize_t receive_with(int socket, std::span<char> space, std::deque<Fd>& descriptors, int flags = 0);

// These two do not wait, and the kernel puts the number of bytes in `header` too, which must be zeroed. The
// second closes the descriptors that come.
ssize_t send_counted(int socket, std::string_view bytes, const Fd* descriptor, mmsghdr& header);
ssize_t receive_counted(int socket, std::span<char> space, mmsghdr& header);

}  // namespace tensorbus::base
