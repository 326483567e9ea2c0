#pragma once

#include <functional>
#include <map>
#include <vector>

#include "daemon/core/outbox.h"

namespace tensorbus::server {

// The sockets of clients from before a crash. What they had written is of no use, since the last broker may
// have read half of it. But a client keeps its end open until it has rejoined, so a socket tells when its
// ghost can go.
class Ghosts {
 public:
  using ForkHandler = std::function<void(core::PeerId parent, base::Fd childs_socket)>;

  Ghosts();

  // Shuts the socket for writing, which is how its client learns of the crash.
  void add(core::PeerId ghost, base::SharedFd socket);
  // Readable when there is something to read().
  [[nodiscard]] int descriptor() const { return events_.get(); }
  // Removes those that have hung up, and returns them.
  std::vector<core::PeerId> read(const ForkHandler& on_fork);

  [[nodiscard]] const std::map<core::PeerId, base::SharedFd>& sockets() const { return sockets_; }

 private:
  base::Fd events_;
  std::map<core::PeerId, base::SharedFd> sockets_;
};

}  // namespace tensorbus::server
