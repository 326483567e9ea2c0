#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// Holds of peers that have hung up, on storages that their GPUs may still touch. The kernel closes a dying
// process's socket before the driver stops its work and closes its blocks, so these holds stay until the
// process has ended. They go at a deadline otherwise, because it may live on without its socket.
class GpuGraceHolds {
 public:
  // Does nothing if there are no holds.
  void add(PeerId peer, std::string description, std::vector<Hold> holds, Time deadline);
  [[nodiscard]] bool contains(PeerId peer) const { return all_.contains(peer); }
  // Keeps the descriptor with which the server watches the process, for as long as that matters.
  void attach(PeerId peer, base::Fd process) { all_.at(peer).process = std::move(process); }
  void end(PeerId peer) { all_.erase(peer); }

  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  // Those on which they keep memory that counts against a quota.
  [[nodiscard]] std::set<DeviceId> devices() const;
  void visit(const BundleVisitor& visitor) const;

 private:
  friend class journal::Saver;

  struct GraceHold {
    std::string description;
    Bundle held;
    Time deadline;
    std::set<DeviceId> devices{};
    base::Fd process{};
  };

  std::map<PeerId, GraceHold> all_;
};

}  // namespace tensorbus::core
