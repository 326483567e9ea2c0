#pragma once

#include <functional>
#include <map>

#include <boost/asio/io_context.hpp>

#include "daemon/core/gpu_grace_holds.h"
#include "daemon/server/watch.h"

namespace tensorbus::server {

// Ends a peer's grace holds ahead of their deadline, when the kernel says that its process has ended.
class ExitWatcher {
 public:
  ExitWatcher(boost::asio::io_context& io, core::GpuGraceHolds& holds, std::function<void()> end_turn)
      : io_(io), holds_(holds), end_turn_(std::move(end_turn)) {}

  // Does nothing if the peer left no grace holds. Its process must be the one that made the socket.
  void watch(core::PeerId peer, int socket);
  // Acts on the exits that have happened by now, without waiting for the loop to report them.
  void look();
  // Stops watching the processes whose holds have gone.
  void prune();

 private:
  struct Process {
    Process(boost::asio::io_context& io, base::Fd its_pidfd)
        : pidfd(std::move(its_pidfd)), watch(io, pidfd.get()) {}

    base::Fd pidfd;
    Watch watch;
  };

  boost::asio::io_context& io_;
  core::GpuGraceHolds& holds_;
  std::function<void()> end_turn_;
  std::map<core::PeerId, Process> processes_;
};

}  // namespace tensorbus::server
