#pragma once

#include <functional>
#include <list>

#include "client/src/link/event_flag.h"
#include "client/src/link/interruptible_condition.h"
#include "client/src/link/lock.h"
#include "client/src/link/transport.h"
#include "client/src/link/wait.h"
#include "client/src/link/yielder.h"

namespace tensorbus::detail {

// Puts a connection's threads to sleep, without its lock. Of the callers that wait, one polls the socket and
// then handles the events of all. Each of the others sleeps until what it waits for has come, or it has to
// take over the polling. A reader thread would add a wake-up to every message.
//
// Each call that waits returns whether a signal handler ended the wait.
class Waiter {
 public:
  using Condition = std::function<bool()>;

  explicit Waiter(ConnectionMutex& mutex) : mutex_(mutex) {}

  [[nodiscard]] bool has_poller() const { return has_poller_; }
  // For the first caller. Once it has read the socket, it must call wake_finished().
  bool poll(const Transport& transport, Clock::time_point deadline, bool is_due_soon)
      REQUIRES(connection_lock);
  // For the others.
  bool sleep(Clock::time_point deadline, const Condition& done) REQUIRES(connection_lock);
  // For a caller that waits no longer.
  void pass_polling_on();
  // For the housekeeper, which has a flag of its own. With no transport it waits only for that.
  bool poll_beside(const EventFlag& flag, const Transport* transport, Clock::time_point deadline,
                   bool is_due_soon = false) REQUIRES(connection_lock);

  // The sleepers whose conditions hold.
  void wake_finished();
  // Those, and the poller.
  void note_change();
  void wake_all();

  // Throws Error.
  void after_fork_in_child();

 private:
  struct Sleeper {
    explicit Sleeper(const Condition& its_condition) : done(its_condition) {}

    const Condition& done;
    InterruptibleCondition woken;
  };

  ConnectionMutex& mutex_;
  bool has_poller_ = false;
  Yielder yielder_;
  EventFlag poller_flag_;
  std::list<Sleeper> sleepers_;
};

}  // namespace tensorbus::detail
