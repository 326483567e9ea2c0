#pragma once

#include <map>
#include <memory>

#include "client/src/lanes/board_user.h"

namespace tensorbus::detail {

// One connection's BoardUsers, by their channels' serials. Each lasts until its last handle is closed.
class BoardUsers {
 public:
  explicit BoardUsers(Memory& memory) : memory_(memory) {}

  // From the broker's greeting.
  void set_after_values(std::uint32_t count) { after_values_ = count; }
  [[nodiscard]] bool has_lanes() const { return after_values_ != 0; }
  // Null for a topic's handle, and unless the broker has lanes.
  BoardUser* of(Handle& handle);
  // Null if no handle has used the channel.
  [[nodiscard]] BoardUser* find(std::uint64_t serial) const;

  void wake_waits() REQUIRES(connection_lock);
  void after_fork_in_child() REQUIRES(connection_lock);

 private:
  Memory& memory_;
  std::uint32_t after_values_ = 0;
  std::map<std::uint64_t, BoardUser*> users_;
};

}  // namespace tensorbus::detail
