#pragma once

#include <functional>
#include <map>
#include <vector>

#include <boost/asio/io_context.hpp>

#include "daemon/core/outbox.h"
#include "daemon/server/watch.h"

namespace tensorbus::server {

// The sockets of clients from before a crash. What they had written is of no use, since the last broker may
// have read half of it. But a client keeps its end open until it has rejoined, so a socket tells when its
// ghost can go.
class Ghosts {
 public:
  struct Hooks {
    std::function<void(core::PeerId parent, base::Fd childs_socket)> on_fork;
    // Those that hang up together come in one call.
    std::function<void(const std::vector<core::PeerId>&)> on_gone;
  };

  Ghosts(boost::asio::io_context& io, Hooks hooks) : io_(io), hooks_(std::move(hooks)) {}

  // Shuts the socket for writing, which is how its client learns of the crash. Throws Error.
  void add(core::PeerId ghost, const base::SharedFd& socket);
  // Each ghost's socket.
  [[nodiscard]] std::map<core::PeerId, int> sockets() const;

 private:
  struct Ghost {
    Ghost(boost::asio::io_context& io, base::SharedFd its_socket)
        : socket(std::move(its_socket)), watch(io, socket->get()) {}

    base::SharedFd socket;
    Watch watch;
  };

  void await_input(core::PeerId ghost);
  void read(core::PeerId ghost);
  void report_gone();

  boost::asio::io_context& io_;
  Hooks hooks_;
  std::map<core::PeerId, Ghost> ghosts_;
  std::vector<core::PeerId> gone_;  // They stay among the ghosts until they are reported.
};

}  // namespace tensorbus::server
