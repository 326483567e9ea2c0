#pragma once

#include <map>
#include <optional>
#include <vector>

#include "daemon/core/storages.h"

namespace tensorbus::server {

// Holds of clients that have hung up, on storages that their GPUs may still touch. The kernel closes a dying
// process's socket before the driver stops its work and closes its blocks, so these holds stay until the
// process has ended. They go after a few seconds at the latest, because it may live on without its socket.
class Departures {
 public:
  Departures();

  void add(int socket, std::vector<core::Hold> holds, core::Time now);
  // Readable when one of the processes has ended.
  [[nodiscard]] int descriptor() const { return endings_.get(); }
  void release_ended();
  void advance(core::Time now);
  [[nodiscard]] std::optional<core::Time> next_deadline() const;
  // Blocks until all the holds have gone.
  void finish();

 private:
  struct Departure {
    std::vector<core::Hold> holds;
    core::Time deadline;
    proto::Fd process;  // Empty if it cannot be watched.
  };

  proto::Fd endings_;
  std::uint64_t last_serial_ = 0;
  std::map<std::uint64_t, Departure> by_serial_;  // So by deadline too.
};

}  // namespace tensorbus::server
