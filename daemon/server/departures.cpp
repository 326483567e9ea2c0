#include "daemon/server/departures.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "proto/errors.h"
#include "proto/unix_socket.h"

namespace tensorbus::server {
namespace {

constexpr std::chrono::seconds longest_departure{3};

// SO_PEERPIDFD, from Linux 6.5. It reaches into other pid namespaces, where a pid means nothing.
constexpr int option_peer_pidfd = 77;

}  // namespace

Departures::Departures() : endings_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!endings_) throw proto::system_failure("make an epoll instance");
}

void Departures::add(int socket, std::vector<core::Hold> holds, core::Time now) {
  if (holds.empty()) return;
  int process = -1;
  socklen_t size = sizeof process;
  const bool found = getsockopt(socket, SOL_SOCKET, option_peer_pidfd, &process, &size) == 0;
  // Kernels differ in what they say of a process that has been reaped.
  if (!found && (errno == EINVAL || errno == ESRCH)) return;
  by_serial_.emplace(++last_serial_,
                     Departure{std::move(holds), now + longest_departure, proto::Fd(process)});
  epoll_event interest{.events = EPOLLIN | EPOLLONESHOT, .data = {.u64 = last_serial_}};
  // If this fails, the deadline serves.
  epoll_ctl(endings_.get(), EPOLL_CTL_ADD, process, &interest);
}

void Departures::release_ended() {
  for (epoll_event ended{}; !by_serial_.empty() && epoll_wait(endings_.get(), &ended, 1, 0) == 1;) {
    const std::uint64_t serial = ended.data.u64;
    by_serial_.erase(serial);
  }
}

void Departures::advance(core::Time now) {
  while (next_deadline().value_or(core::Time::max()) <= now) by_serial_.erase(by_serial_.begin());
}

std::optional<core::Time> Departures::next_deadline() const {
  if (by_serial_.empty()) return std::nullopt;
  return by_serial_.begin()->second.deadline;
}

void Departures::finish() {
  while (const std::optional<core::Time> deadline = next_deadline()) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline - core::Time::clock::now());
    if (left.count() > 0) proto::poll_for(descriptor(), POLLIN, left);
    release_ended();
    advance(core::Time::clock::now());
  }
}

}  // namespace tensorbus::server
