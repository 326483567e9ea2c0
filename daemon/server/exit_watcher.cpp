#include "daemon/server/exit_watcher.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/errors.h"

namespace tensorbus::server {
namespace {

// SO_PEERPIDFD, from Linux 6.5. It reaches into other pid namespaces, where a pid means nothing.
constexpr int option_peer_pidfd = 77;

}  // namespace

ExitWatcher::ExitWatcher(core::GpuGraceHolds& grace_holds)
    : grace_holds_(grace_holds), events_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!events_) throw base::system_failure("make an epoll instance");
}

// Where a call fails, the deadline serves.
void ExitWatcher::watch(core::PeerId peer, int socket) {
  if (!grace_holds_.contains(peer)) return;
  int process = -1;
  socklen_t size = sizeof process;
  if (getsockopt(socket, SOL_SOCKET, option_peer_pidfd, &process, &size) != 0) {
    // Kernels differ in what they say of a process that has been reaped.
    if (errno == EINVAL || errno == ESRCH) grace_holds_.end(peer);
    return;
  }
  grace_holds_.attach(peer, base::Fd(process));
  epoll_event interest{.events = EPOLLIN | EPOLLONESHOT, .data = {.u64 = peer}};
  epoll_ctl(events_.get(), EPOLL_CTL_ADD, process, &interest);
}

void ExitWatcher::read() {
  for (epoll_event ended{}; grace_holds_.next_deadline() && epoll_wait(events_.get(), &ended, 1, 0) == 1;)
    grace_holds_.end(ended.data.u64);
}

}  // namespace tensorbus::server
