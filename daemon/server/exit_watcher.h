#pragma once

#include "daemon/core/gpu_grace_holds.h"

namespace tensorbus::server {

// Ends a departure ahead of its deadline, when the kernel says that its process has ended.
class ExitWatcher {
 public:
  explicit ExitWatcher(core::GpuGraceHolds& grace_holds);

  // Does nothing if the peer left no departure. Its process must be the one that made the socket.
  void watch(core::PeerId peer, int socket);
  // Readable when there is something to read().
  [[nodiscard]] int descriptor() const { return events_.get(); }
  void read();

 private:
  core::GpuGraceHolds& grace_holds_;
  base::Fd events_;
};

}  // namespace tensorbus::server
