#include "daemon/server/endings.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "proto/errors.h"

namespace tensorbus::server {
namespace {

// SO_PEERPIDFD, from Linux 6.5. It reaches into other pid namespaces, where a pid means nothing.
constexpr int option_peer_pidfd = 77;

}  // namespace

Endings::Endings(core::Departures& departures)
    : departures_(departures), events_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!events_) throw proto::system_failure("make an epoll instance");
}

// Where a call fails, the deadline serves.
void Endings::watch(core::PeerId peer, int socket) {
  if (!departures_.contains(peer)) return;
  int process = -1;
  socklen_t size = sizeof process;
  if (getsockopt(socket, SOL_SOCKET, option_peer_pidfd, &process, &size) != 0) {
    // Kernels differ in what they say of a process that has been reaped.
    if (errno == EINVAL || errno == ESRCH) departures_.end(peer);
    return;
  }
  departures_.attach(peer, proto::Fd(process));
  epoll_event interest{.events = EPOLLIN | EPOLLONESHOT, .data = {.u64 = peer}};
  epoll_ctl(events_.get(), EPOLL_CTL_ADD, process, &interest);
}

void Endings::read() {
  for (epoll_event ended{}; departures_.next_deadline() && epoll_wait(events_.get(), &ended, 1, 0) == 1;)
    departures_.end(ended.data.u64);
}

}  // namespace tensorbus::server
