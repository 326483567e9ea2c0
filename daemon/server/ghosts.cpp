#include "daemon/server/ghosts.h"

#include <sys/socket.h>

#include <array>

#include <boost/asio/post.hpp>

#include "base/errors.h"
#include "base/passing.h"
#include "base/unix_socket.h"

namespace tensorbus::server {

void Ghosts::add(core::PeerId ghost, const base::SharedFd& socket) try {
  ghosts_.try_emplace(ghost, io_, socket);
  shutdown(socket->get(), SHUT_WR);
  await_input(ghost);
} catch (const boost::system::system_error& failure) {
  throw base::system_failure("watch a client's old socket", failure.code().value());
}

std::map<core::PeerId, int> Ghosts::sockets() const {
  std::map<core::PeerId, int> numbers;
  for (const auto& [peer, ghost] : ghosts_) numbers.emplace(peer, ghost.socket->get());
  return numbers;
}

void Ghosts::await_input(core::PeerId ghost) {
  ghosts_.at(ghost).watch.async_wait(Watch::wait_read,
                                     [this, ghost](const auto& /*never cancelled*/) { read(ghost); });
}

void Ghosts::read(core::PeerId ghost) {
  std::array<char, 16 << 10> ignored{};
  std::deque<base::Fd> files;
  const ssize_t bytes = base::receive_with(ghosts_.at(ghost).socket->get(), ignored, files);
  const bool has_hung_up = bytes == 0 || (bytes < 0 && errno == ECONNRESET);
  for (base::Fd& file : files) {
    if (base::is_unix_stream(file)) hooks_.on_fork(ghost, std::move(file));
  }
  if (!has_hung_up) return await_input(ghost);
  if (gone_.empty()) boost::asio::post(io_, [this] { report_gone(); });
  gone_.push_back(ghost);
}

void Ghosts::report_gone() {
  for (const core::PeerId ghost : gone_) ghosts_.erase(ghost);
  hooks_.on_gone(std::exchange(gone_, {}));
}

}  // namespace tensorbus::server
