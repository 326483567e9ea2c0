#include "base/passing.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

namespace tensorbus::base {
namespace {

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(sizeof(int) * most_unread_descriptors)> bytes;
};

// Calls `send` once `message` describes the bytes and the descriptor.
template <typename Send>
ssize_t send_as(msghdr& message, std::string_view bytes, const Fd* descriptor, const Send& send) {
  iovec part{const_cast<char*>(bytes.data()), bytes.size()};
  ControlBuffer buffer{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  if (descriptor != nullptr) {
    const int number = descriptor->get();
    message.msg_control = buffer.bytes.data();
    message.msg_controllen = CMSG_SPACE(sizeof number);
    cmsghdr* control = CMSG_FIRSTHDR(&message);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof number);
    std::memcpy(CMSG_DATA(control), &number, sizeof number);
  }
  const ssize_t count = send();
  message = {};
  return count;
}

}  // namespace

ssize_t send_with(int socket, std::string_view bytes, const Fd* descriptor, int flags) {
  msghdr message{};
  return send_as(message, bytes, descriptor, [&] { return sendmsg(socket, &message, flags | MSG_NOSIGNAL); });
}

ssize_t send_counted(int socket, std::string_view bytes, const Fd* descriptor, mmsghdr& header) {
  return send_as(header.msg_hdr, bytes, descriptor, [&]() -> ssize_t {
    return sendmmsg(socket, &header, 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1 ? ssize_t{header.msg_len} : -1;
  });
}

ssize_t receive_counted(int socket, std::span<char> space, mmsghdr& header) {
  iovec part{space.data(), space.size()};
  header.msg_hdr.msg_iov = &part;
  header.msg_hdr.msg_iovlen = 1;
  const int messages = recvmmsg(socket, &header, 1, MSG_DONTWAIT, nullptr);
  header.msg_hdr = {};
  return messages == 1 ? ssize_t{header.msg_len} : -1;
}

ssize_t receive_with(int socket, std::span<char> space, std::deque<Fd>& descriptors, int flags) {
  iovec part{space.data(), space.size()};
  ControlBuffer buffer{};
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = buffer.bytes.data();
  message.msg_controllen = buffer.bytes.size();
  const ssize_t count = recvmsg(socket, &message, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count <= 0) return count;
  const cmsghdr* control = CMSG_FIRSTHDR(&message);
  if (control != nullptr && control->cmsg_level == SOL_SOCKET && control->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < control->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(control) + at, sizeof number);
      descriptors.emplace_back(number);
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) descriptors.emplace_back();
  return count;
}

}  // namespace tensorbus::base
