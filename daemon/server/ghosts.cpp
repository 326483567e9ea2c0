#include "daemon/server/ghosts.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>

#include "base/errors.h"
#include "base/passing.h"
#include "base/unix_socket.h"

namespace tensorbus::server {

Ghosts::Ghosts() : events_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!events_) throw base::system_failure("make an epoll instance");
}

void Ghosts::add(core::PeerId ghost, base::SharedFd socket) {
  epoll_event interest{.events = EPOLLIN, .data = {.u64 = ghost}};
  if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, socket->get(), &interest) != 0)
    throw base::system_failure("watch a client's old socket");
  shutdown(socket->get(), SHUT_WR);
  sockets_.emplace(ghost, std::move(socket));
}

std::vector<core::PeerId> Ghosts::read(const ForkHandler& on_fork) {
  std::array<epoll_event, 256> ready{};
  std::array<char, 16 << 10> ignored{};
  const int count = epoll_wait(events_.get(), ready.data(), ready.size(), 0);
  std::vector<core::PeerId> gone;
  for (const epoll_event& event : std::span(ready).first(static_cast<std::size_t>(std::max(count, 0)))) {
    const core::PeerId ghost = event.data.u64;
    const int socket = sockets_.at(ghost)->get();
    std::deque<base::Fd> files;
    const ssize_t bytes = base::receive_with(socket, ignored, files);
    if (bytes == 0 || (bytes < 0 && errno == ECONNRESET)) {
      epoll_ctl(events_.get(), EPOLL_CTL_DEL, socket, nullptr);
      sockets_.erase(ghost);
      gone.push_back(ghost);
    }
    for (base::Fd& file : files) {
      if (base::is_unix_stream(file)) on_fork(ghost, std::move(file));
    }
  }
  return gone;
}

}  // namespace tensorbus::server
