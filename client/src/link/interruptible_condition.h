#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>

#include "base/times.h"
#include "client/src/link/lock.h"

namespace tensorbus::detail {

// A condition variable, except that a signal handler ends a wait. The connection's lock guards it.
class InterruptibleCondition {
 public:
  void notify_all() {
    if (sleepers_ == 0) return;
    ++count_;
    syscall(SYS_futex, &count_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  // Returns whether a signal ended the wait.
  bool wait(ConnectionMutex& mutex, std::chrono::steady_clock::time_point deadline) {
    const timespec until = base::to_timespec(deadline.time_since_epoch());
    const std::uint32_t seen = count_;
    ++sleepers_;
    mutex.unlock();
    const bool signalled = syscall(SYS_futex, &count_, FUTEX_WAIT_BITSET_PRIVATE, seen, &until, nullptr,
                                   FUTEX_BITSET_MATCH_ANY) != 0 &&
                           errno == EINTR;
    mutex.lock();
    --sleepers_;
    return signalled;
  }

 private:
  std::atomic<std::uint32_t> count_ = 0;
  std::size_t sleepers_ = 0;
};

}  // namespace tensorbus::detail
