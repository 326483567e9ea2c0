#include "daemon/server/listener.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "base/errors.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "proto/failure.h"
#include "proto/frames.h"

namespace tensorbus::server {
namespace {

using base::Fd;

bool has_supplementary_group(const Fd& client, gid_t group) {
  std::vector<gid_t> groups(NGROUPS_MAX);
  auto bytes = static_cast<socklen_t>(groups.size() * sizeof(gid_t));
  if (getsockopt(client.get(), SOL_SOCKET, SO_PEERGROUPS, groups.data(), &bytes) != 0) return false;
  groups.resize(bytes / sizeof(gid_t));
  return std::ranges::find(groups, group) != groups.end();
}

}  // namespace

Listener::Listener(Fd socket, std::string path, std::optional<gid_t> group)
    : socket_(std::move(socket)), path_(std::move(path)), group_(group), spare_(base::stream_socket()) {
  if (fcntl(socket_.get(), F_SETFL, O_NONBLOCK) != 0) throw base::system_failure("take the listening socket");
}

Fd Listener::accept() {
  const auto take_client = [this] { return Fd(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)); };
  Fd client = take_client();
  if (!client && errno == EMFILE) {
    const Error reason = base::error(ErrorCode::unavailable,
                                     "the broker is out of file descriptors. Raise its limit on open files.");
    spare_ = Fd();
    const bool had_caller = turn_away(take_client(), reason);
    spare_ = Fd(fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0));
    if (had_caller) throw Error(reason);
  }
  if (!client || is_welcome(client)) return client;
  const Error reason =
      base::error(ErrorCode::permission_denied,
                  "this user may not use the broker at {}. See tensorbusd --group.", base::quote(path_));
  turn_away(client, reason);
  throw Error(reason);
}

bool turn_away(const Fd& client, const Error& reason) {
  if (!client) return false;
  wire::Event event;
  proto::write_failure(*event.mutable_farewell(), reason);
  proto::FrameWriter writer;
  writer.append(event);
  writer.flush(client.get());
  return true;
}

bool Listener::is_welcome(const Fd& client) const {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  if (getsockopt(client.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0) return false;
  if (peer.uid == 0 || peer.uid == geteuid()) return true;
  return group_ && (peer.gid == *group_ || has_supplementary_group(client, *group_));
}

}  // namespace tensorbus::server
