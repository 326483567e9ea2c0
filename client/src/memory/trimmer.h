#pragma once

#include "client/src/memory/memory.h"

namespace tensorbus::detail {

// Gives idle memory back to the system, and its quota to the broker. The housekeeper runs it.
class Trimmer {
 public:
  explicit Trimmer(Memory& memory) : memory_(memory) {}

  // Quota is short: for this long, memory goes as soon as it is free.
  void hurry(Clock::duration period) REQUIRES(connection_lock) { hurries_until_ = Clock::now() + period; }
  [[nodiscard]] bool is_in_a_hurry() const REQUIRES(connection_lock) { return Clock::now() < hurries_until_; }

  // These two release the lock while they punch.
  void trim_if_due() REQUIRES(connection_lock);
  void trim_all() REQUIRES(connection_lock) { trim(0); }
  [[nodiscard]] Clock::time_point next_deadline() const REQUIRES(connection_lock);

 private:
  void trim(std::uint32_t idle_ticks) REQUIRES(connection_lock);
  [[nodiscard]] bool punch(const Arena::Idle& idle) const REQUIRES(connection_lock);
  void surrender(const Arena::Idle& idle) REQUIRES(connection_lock);

  Memory& memory_;
  Clock::time_point next_tick_ GUARDED_BY(connection_lock);
  Clock::time_point hurries_until_ GUARDED_BY(connection_lock);
};

}  // namespace tensorbus::detail
