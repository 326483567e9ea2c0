#pragma once

#include <mutex>

#include "client/src/link/event_flag.h"
#include "client/src/link/interruptible_condition.h"
#include "client/src/link/lock.h"
#include "client/src/link/transport.h"
#include "client/src/link/wait.h"

namespace tensorbus::detail {

// Puts a connection's threads to sleep, without its lock. Of the callers that wait, one polls the socket and
// then handles the events of all. The others sleep until it has. A reader thread would add a wake-up to every
// message.
//
// Each call that waits returns whether a signal handler ended the wait.
class Waiter {
 public:
  explicit Waiter(ConnectionMutex& mutex) : mutex_(mutex) {}

  [[nodiscard]] bool has_poller() const { return has_poller_; }
  // For the first caller. Once it has read the socket, it must call wake_sleepers().
  bool poll(const Transport& transport, Clock::time_point deadline) REQUIRES(connection_lock);
  // For the others.
  bool sleep(Clock::time_point deadline) REQUIRES(connection_lock) { return changed_.wait(mutex_, deadline); }
  // For the housekeeper, which has a flag of its own. With no transport it waits only for that.
  bool poll_beside(const EventFlag& flag, const Transport* transport, Clock::time_point deadline)
      REQUIRES(connection_lock);

  void wake_sleepers() { changed_.notify_all(); }
  void wake_all();

  // Throws Error.
  void after_fork_in_child();

 private:
  ConnectionMutex& mutex_;
  bool has_poller_ = false;
  EventFlag poller_flag_;
  InterruptibleCondition changed_;
};

}  // namespace tensorbus::detail
