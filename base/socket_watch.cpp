#include "base/socket_watch.h"

#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>

#include <array>
#include <cstring>
#include <span>

#include "base/errors.h"
#include "base/unix_socket.h"

namespace tensorbus::base {
namespace {

// Zeros where the bytes end too soon.
template <typename Record>
Record record_at(std::span<const char> bytes, std::size_t offset) {
  Record record{};
  if (offset + sizeof record <= bytes.size()) std::memcpy(&record, &bytes[offset], sizeof record);
  return record;
}

}  // namespace

Fd open_socket_watch() {
  Fd watch(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!watch) throw system_failure("watch a socket");
  return watch;
}

bool is_socket_watch(const Fd& file) {
  return has_option(file, SO_DOMAIN, AF_NETLINK) && has_option(file, SO_PROTOCOL, NETLINK_SOCK_DIAG);
}

std::optional<SocketFacts> look_at_socket(const Fd& watch, std::uint32_t inode) {
  struct {
    nlmsghdr header;
    unix_diag_req body;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.body.sdiag_family = AF_UNIX;
  request.body.udiag_ino = inode;
  request.body.udiag_show = UDIAG_SHOW_NAME | UDIAG_SHOW_PEER;
  request.body.udiag_cookie[0] = request.body.udiag_cookie[1] = ~0U;  // Any.

  // The kernel answers within the send. A broker that was killed may have left an earlier answer unread.
  std::array<char, 512> buffer{};
  std::ignore = recv(watch.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  const ssize_t length = send(watch.get(), &request, sizeof request, MSG_DONTWAIT) < 0
                             ? -1
                             : recv(watch.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (length < 0) throw system_failure("watch a socket");
  const std::span<const char> answer(buffer.data(), static_cast<std::size_t>(length));

  if (record_at<nlmsghdr>(answer, 0).nlmsg_type == NLMSG_ERROR) {
    const int error = -record_at<nlmsgerr>(answer, sizeof(nlmsghdr)).error;
    if (error != ENOENT) throw system_failure("watch a socket", error);
    return std::nullopt;
  }
  SocketFacts facts;
  for (std::size_t at = sizeof(nlmsghdr) + sizeof(unix_diag_msg);;) {
    const auto [bytes, type] = record_at<rtattr>(answer, at);
    if (bytes == 0) return facts;
    if (type == UNIX_DIAG_NAME) facts.has_name = true;
    if (type == UNIX_DIAG_PEER) facts.peer = record_at<std::uint32_t>(answer, at + sizeof(rtattr));
    at += RTA_ALIGN(bytes);
  }
}

}  // namespace tensorbus::base
