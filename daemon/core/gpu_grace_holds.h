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
  explicit GpuGraceHolds(Recorder& recorder) : recorder_(recorder) {}

  // Does nothing if there are no holds.
  void add(PeerId peer, std::string description, std::vector<Hold> holds, Time deadline);
  [[nodiscard]] bool contains(PeerId peer) const { return state_.all.contains(peer); }
  void end(PeerId peer);

  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  // Those on which they keep memory that counts against a quota.
  [[nodiscard]] std::set<DeviceId> devices() const;
  void visit(const BundleVisitor& visitor) const;

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  struct GraceHold {
    std::string description;
    Bundle held;
    Time deadline;
    std::set<DeviceId> devices{};
  };

  static void record(Recorder& recorder, PeerId peer, const GraceHold& hold);

  struct State {
    std::map<PeerId, GraceHold> all;
  };

  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
