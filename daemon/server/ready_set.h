#pragma once

#include <sys/epoll.h>

#include <vector>

#include "base/errors.h"
#include "base/fd.h"
#include "daemon/core/outbox.h"

namespace tensorbus::server {

// Tells which clients' sockets have input now, at a cost that does not grow with the idle ones. The event
// loop cannot be asked that in the middle of a turn.
class ReadySet {
 public:
  struct Ready {
    core::PeerId peer;
    bool has_hung_up;
  };

  ReadySet() {
    if (!epoll_) throw base::system_failure("make an epoll instance");
  }

  // Throws Error.
  void add(core::PeerId peer, int socket) {
    epoll_event event{.events = EPOLLIN, .data = {.u64 = peer}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0)
      throw base::system_failure("watch a client's socket");
    events_.resize(std::max(events_.size(), ++count_));
  }

  void remove(int socket) {
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr) == 0) --count_;
  }

  std::vector<Ready> look() {
    const auto count =
        TEMP_FAILURE_RETRY(epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()), 0));
    std::vector<Ready> ready;
    for (const epoll_event& event : std::span(events_).first(static_cast<std::size_t>(std::max(count, 0L))))
      ready.push_back({event.data.u64, (event.events & EPOLLHUP) != 0});
    return ready;
  }

 private:
  base::Fd epoll_{epoll_create1(EPOLL_CLOEXEC)};
  std::size_t count_ = 0;
  std::vector<epoll_event> events_{1};
};

}  // namespace tensorbus::server
