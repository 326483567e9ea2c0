#include "daemon/server/exit_watcher.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/unix_socket.h"

namespace tensorbus::server {

void ExitWatcher::watch(core::PeerId peer, int socket) try {
  // SO_PEERPIDFD, from Linux 6.5. It reaches into other pid namespaces, where a pid means nothing.
  constexpr int option_peer_pidfd = 77;
  if (!holds_.contains(peer)) return;
  int pidfd = -1;
  socklen_t size = sizeof pidfd;
  if (getsockopt(socket, SOL_SOCKET, option_peer_pidfd, &pidfd, &size) != 0) {
    // Kernels differ in what they say of a process that has been reaped. After any other failure, the
    // deadline serves.
    if (errno == EINVAL || errno == ESRCH) holds_.end(peer);
    return;
  }
  Process& process = processes_.try_emplace(peer, io_, base::Fd(pidfd)).first->second;
  process.watch.async_wait(Watch::wait_read, [this, peer](const boost::system::error_code& cancelled) {
    if (cancelled) return;
    holds_.end(peer);
    end_turn_();
  });
} catch (const boost::system::system_error&) {
  // The loop has no room to watch it, so the deadline serves.
}

void ExitWatcher::look() {
  for (const auto& [peer, process] : processes_) {
    if (base::poll_for(process.pidfd.get(), POLLIN) != 0) holds_.end(peer);
  }
}

void ExitWatcher::prune() {
  std::erase_if(processes_, [this](const auto& entry) { return !holds_.contains(entry.first); });
}

}  // namespace tensorbus::server
