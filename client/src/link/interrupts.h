#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "client/src/link/lock.h"
#include "client/src/link/wait.h"

namespace tensorbus::detail {

// When one wait runs the program's check. See set_interrupt_check().
class Interrupts {
 public:
  static inline std::atomic<bool (*)()> check = nullptr;

  explicit Interrupts(bool are_wanted)
      : next_(are_wanted && check != nullptr ? Clock::now() + period : never) {}

  [[nodiscard]] Clock::time_point next() const { return next_; }
  [[nodiscard]] bool is_due() const { return next_ != never && Clock::now() >= next_; }

  // Whether the wait must end. It releases the lock.
  bool has_come(ConnectionMutex& mutex) REQUIRES(connection_lock) {
    next_ = syscall(SYS_gettid) == getpid() ? Clock::now() + period : never;
    const Unlocked unlocked(mutex);
    return next_ != never && check.load()();
  }

 private:
  static constexpr std::chrono::milliseconds period{50};

  Clock::time_point next_;
};

}  // namespace tensorbus::detail
