#include "daemon/server/listener.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <vector>

#include <spdlog/spdlog.h>

#include "proto/errors.h"
#include "proto/failure.h"
#include "proto/frames.h"
#include "proto/unix_socket.h"

namespace tensorbus::server {
namespace {

using proto::Fd;

void turn_away(const Fd& client, const Error& reason) {
  spdlog::warn("turned a client away: {}", reason.what());
  wire::Event event;
  proto::write_failure(*event.mutable_farewell(), reason);
  proto::FrameWriter writer;
  writer.append(event);
  writer.flush(client.get());
}

bool has_supplementary_group(const Fd& client, gid_t group) {
  std::vector<gid_t> groups(NGROUPS_MAX);
  auto bytes = static_cast<socklen_t>(groups.size() * sizeof(gid_t));
  if (getsockopt(client.get(), SOL_SOCKET, SO_PEERGROUPS, groups.data(), &bytes) != 0) return false;
  groups.resize(bytes / sizeof(gid_t));
  return std::ranges::find(groups, group) != groups.end();
}

}  // namespace

Listener::Listener(std::filesystem::path path, std::optional<gid_t> group)
    : path_(std::move(path)), group_(group), spare_(proto::stream_socket()) {
  std::ignore = proto::socket_address(path_);
  if (path_.has_parent_path()) std::filesystem::create_directories(path_.parent_path());
  take_lock();
  remove_stale_socket();
  listen();
}

// The lock file stays: if it went, two brokers could each lock a file of that name.
Listener::~Listener() { unlink(path_.c_str()); }

void Listener::take_lock() {
  const std::filesystem::path lock_path = path_.native() + ".lock";
  if (!Fd(open(lock_path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR))) {
    throw proto::file_failure("create", lock_path);
  }
  lock_ = boost::interprocess::file_lock(lock_path.c_str());
  // The second test is for a lock file that a cleaner of temporary files has removed.
  if (!lock_.try_lock() || proto::connect_if_listening(path_)) {
    throw SocketTaken(fmt::format("a broker is already running at {:?}", path_.native()));
  }
}

void Listener::remove_stale_socket() const {
  const auto status = std::filesystem::symlink_status(path_);
  if (!exists(status)) return;
  if (!is_socket(status)) throw proto::invalid("{:?} exists, and is not a socket", path_.native());
  std::filesystem::remove(path_);
}

void Listener::listen() {
  socket_ = proto::stream_socket();
  const sockaddr_un address = proto::socket_address(path_);
  const mode_t mode = S_IRUSR | S_IWUSR | (group_ ? S_IRGRP | S_IWGRP : 0);
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      chmod(path_.c_str(), mode) != 0) {
    throw proto::file_failure("create the socket", path_);
  }
  if (group_ && chown(path_.c_str(), static_cast<uid_t>(-1), *group_) != 0)
    throw proto::file_failure("set the group of", path_);
  if (fcntl(socket_.get(), F_SETFL, O_NONBLOCK) != 0 || ::listen(socket_.get(), SOMAXCONN) != 0) {
    throw proto::file_failure("listen at", path_);
  }
}

Fd Listener::accept() {
  const auto take_client = [this] { return Fd(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)); };
  Fd client = take_client();
  if (!client && errno == EMFILE) {
    spare_ = Fd();
    if (const Fd unlucky = take_client()) {
      turn_away(unlucky,
                proto::error(ErrorCode::unavailable,
                             "the broker is out of file descriptors. Raise its limit on open files."));
    }
    spare_ = Fd(fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0));
  }
  if (!client || is_welcome(client)) return client;
  turn_away(client, proto::error(ErrorCode::permission_denied,
                                 "this user may not use the broker at {:?}. See tensorbusd --group.",
                                 path_.native()));
  return {};
}

bool Listener::is_welcome(const Fd& client) const {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  if (getsockopt(client.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0) return false;
  if (peer.uid == 0 || peer.uid == geteuid()) return true;
  return group_ && (peer.gid == *group_ || has_supplementary_group(client, *group_));
}

}  // namespace tensorbus::server
