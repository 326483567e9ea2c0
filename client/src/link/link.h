#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "client/src/link/calls.h"
#include "client/src/link/interrupts.h"
#include "client/src/link/lock.h"
#include "client/src/link/mark.h"
#include "client/src/link/parked_call.h"
#include "client/src/link/transport.h"
#include "client/src/link/waiter.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {

// What a Link tells the connection that owns it, always under the lock. None of these may wait.
class LinkOwner {
 public:
  virtual ~LinkOwner() = default;

  // A caller has taken the lock.
  virtual void on_call() REQUIRES(connection_lock) = 0;
  // The last chance to queue what must go ahead of the next request.
  virtual void on_request() REQUIRES(connection_lock) = 0;
  // There is work that must get done even if no further call comes.
  virtual void on_chore() REQUIRES(connection_lock) = 0;
  // Any event but a reply. Throws ProtocolError.
  virtual void on_event(const wire::Event& event, base::Fd descriptor) REQUIRES(connection_lock) = 0;
  // The handle must stay open at the broker from the first to the second, for a call that has no thread.
  virtual void keep_handle(proto::HandleId source) REQUIRES(connection_lock) = 0;
  virtual void let_go_of_handle(proto::HandleId source) REQUIRES(connection_lock) = 0;
  // The call has lost its caller.
  virtual void on_late_reply(wire::Reply& reply, proto::HandleId source) REQUIRES(connection_lock) = 0;
  // A handle has been closed, and threads may be waiting on it elsewhere than here.
  virtual void on_waits_ended() REQUIRES(connection_lock) = 0;
  virtual void on_lost() REQUIRES(connection_lock) = 0;
};

// What becomes of a call whose caller is interrupted.
struct Aftermath {
  proto::HandleId source = 0;  // The handle that it is about.
  Calls::ReplyHandler undo{};  // For a call that has no source, and brings no value.
};

Error would_block();

// Sends requests to a broker, and waits for the replies.
//
// A wait releases the lock. A crash of the broker is only a pause here, since its successor takes the socket
// over.
class Link final : public Notifier {
 public:
  using Condition = Waiter::Condition;

  Link(ConnectionMutex& mutex, LinkOwner& owner, base::Fd socket)
      : mutex_(mutex), owner_(owner), transport_(std::in_place, std::move(socket), mutex), waiter_(mutex) {}

  [[nodiscard]] ConnectionMutex& mutex() const { return mutex_; }
  // Throws broker_lost.
  void begin_call() REQUIRES(connection_lock);

  // Both return the reply, or throw its failure unless that is about unseen devices.
  wire::Reply call(wire::Request& request, base::SharedFd descriptor = nullptr, Aftermath aftermath = {})
      REQUIRES(connection_lock);
  // `source` is the handle that the call takes values from. Values that come too late go back to it.
  wire::Reply call(wire::Request& request, Wait& wait, proto::HandleId source = 0) REQUIRES(connection_lock);
  // The first call. It takes this process's mark along.
  wire::Reply greet(wire::Request& hello, Wait& wait) REQUIRES(connection_lock);
  // For a call that no thread waits for. `on_reply` never runs if the connection is lost first.
  void call_unattended(wire::Request& request, Calls::ReplyHandler on_reply,
                       base::SharedFd descriptor = nullptr) REQUIRES(connection_lock);
  // Waits while other threads have much in the queue. Throws timeout.
  void await_short_queue(Wait& wait) REQUIRES(connection_lock);
  // Returns once the kernel has the whole request.
  void send(const wire::Request& request, const Wait& wait) REQUIRES(connection_lock);
  // What the socket does not take now, it is offered later.
  void notify(const wire::Request& request) override REQUIRES(connection_lock);
  // The same, but it goes only with the next request or read_events().
  void queue(const wire::Request& request, base::SharedFd descriptor = nullptr) REQUIRES(connection_lock);

  // Writes what is queued, and handles the events that have arrived.
  void read_events() REQUIRES(connection_lock);
  // The same, unless it has just done so. It is for calls that make no other system call.
  void read_events_now_and_then() REQUIRES(connection_lock);
  // Handles events until `done`. False at the deadline, and once the connection is lost.
  bool wait_until(Clock::time_point deadline, const Condition& done, bool is_due_soon = false)
      REQUIRES(connection_lock);
  // It also ends if the wait's handle is closed, and a signal may bring its deadline forward.
  void wait_until(Wait& wait, const Condition& done) REQUIRES(connection_lock);
  // For a change that is no event, and that another thread may wait for.
  void note_change() REQUIRES(connection_lock) { waiter_.note_change(); }
  // Returns once this process has heard of every client that had gone by now.
  void sync() REQUIRES(connection_lock);
  void end_closed_waits() REQUIRES(connection_lock);
  void note_chore() REQUIRES(connection_lock) { owner_.on_chore(); }
  // For the housekeeper: sleeps until the flag, the deadline or, if it listens, the socket.
  void rest(const EventFlag& flag, bool listens, Clock::time_point deadline) REQUIRES(connection_lock);

  void give_up(ParkedCall& parked) REQUIRES(connection_lock);
  // It is told when any parked call may have ended without a reply.
  void add_ready_list(const std::shared_ptr<ReadyList>& list) REQUIRES(connection_lock);

  // The next event loop that looks in does this, and so once for all that its tasks have done meanwhile.
  // If all loops are held up, the housekeeper does.
  void leave_to_a_loop(std::function<void()> chore) REQUIRES(connection_lock);
  void do_loops_chores() REQUIRES(connection_lock);

  // Every call fails from now on.
  void lose(const Error& reason) REQUIRES(connection_lock);
  void lose(const proto::ProtocolError& violation) REQUIRES(connection_lock);
  [[nodiscard]] bool is_lost() const REQUIRES(connection_lock) { return lost_.has_value(); }
  void throw_if_lost() const REQUIRES(connection_lock);

  Calls& calls() REQUIRES(connection_lock) { return calls_; }
  // Not once the connection is lost.
  Transport& transport() REQUIRES(connection_lock) { return *transport_; }

  // Sends the child's mark, and a Fork with one end of a new socket pair, of which the child gets the other.
  // It returns once the kernel has all that is queued.
  void before_fork(const wire::Request& fork) REQUIRES(connection_lock);
  void after_fork_in_parent() REQUIRES(connection_lock);
  // Throws Error.
  void after_fork_in_child() REQUIRES(connection_lock);
  // It differs in a forked child, where whatever the broker has given to the parent alone counts for nothing.
  [[nodiscard]] std::uint64_t forks() const { return forks_; }

 private:
  // Returns the position in the stream at which the request ends.
  std::uint64_t post(const wire::Request& request, base::SharedFd descriptor = nullptr)
      REQUIRES(connection_lock);
  static base::CheckedFd make_spare();
  void write_queued() REQUIRES(connection_lock);
  // Returns whether there was anything to read.
  bool read_once() REQUIRES(connection_lock);
  wire::Reply await_reply(proto::RequestId id, Wait& wait, proto::HandleId source) REQUIRES(connection_lock);
  void await_abandoned_calls(Wait& wait, proto::HandleId source) REQUIRES(connection_lock);
  wire::Reply take_reply(proto::RequestId id) REQUIRES(connection_lock);
  // Whether its reply has come or not.
  void give_up(proto::RequestId id, Aftermath aftermath) REQUIRES(connection_lock);

  wire::Reply resume_or_park(ParkedCall& parked, wire::Request& request, proto::HandleId source)
      REQUIRES(connection_lock);
  [[noreturn]] void park(ParkedCall& parked, wire::Request& request, proto::HandleId source)
      REQUIRES(connection_lock);
  [[noreturn]] void park_behind_the_rest(ParkedCall& parked) REQUIRES(connection_lock);
  // Throws would_block unless the kernel has all that is queued.
  void await_output(ParkedCall& parked) REQUIRES(connection_lock);
  void wake_parked_calls() REQUIRES(connection_lock);

  // Sleeps until `done` may hold. Returns whether a signal handler ended that.
  bool wait_once(Clock::time_point deadline, const Condition& done, bool is_due_soon = false)
      REQUIRES(connection_lock);
  // Throws interrupted.
  void check(Interrupts& interrupts) REQUIRES(connection_lock);
  // False once the broker has neither read nor written for that long, or the connection is lost.
  bool wait_while_moving(Clock::duration patience, const Condition& done) REQUIRES(connection_lock);
  // False if the broker stays silent. If it has gone, the caller finds that out next.
  bool hear_from_broker(const Wait& wait, const Condition& done) REQUIRES(connection_lock);

  ConnectionMutex& mutex_;
  LinkOwner& owner_;
  std::optional<Transport> transport_
      GUARDED_BY(connection_lock);  // Absent only once the connection is lost.
  Calls calls_ GUARDED_BY(connection_lock){*this};
  Waiter waiter_ GUARDED_BY(connection_lock);
  std::optional<Error> lost_ GUARDED_BY(connection_lock);
  Clock::time_point last_reading_ GUARDED_BY(connection_lock);
  std::vector<std::weak_ptr<ReadyList>> ready_lists_ GUARDED_BY(connection_lock);
  std::vector<std::function<void()>> loops_chores_ GUARDED_BY(connection_lock);
  std::atomic<std::uint64_t> forks_ = 0;
  // They must go before the socket closes, or the broker would have to look again.
  std::vector<Mark> marks_ GUARDED_BY(connection_lock);
  // It is closed for a fork, so that there is always room for the child's mark.
  base::CheckedFd spare_ GUARDED_BY(connection_lock) = make_spare();
  // During a fork.
  base::Fd child_socket_ GUARDED_BY(connection_lock);
  Mark child_mark_ GUARDED_BY(connection_lock);
};

// The lock, for a public call. Throws broker_lost.
class SCOPED_LOCK CallLock {
 public:
  explicit CallLock(Link& link) ACQUIRE(connection_lock) : lock_(link.mutex()) { link.begin_call(); }
  ~CallLock() RELEASE() {}  // NOLINT(modernize-use-equals-default): the annotation needs a body.

 private:
  Lock lock_;
};

}  // namespace tensorbus::detail
