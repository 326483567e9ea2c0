#pragma once

#include <atomic>
#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <thread>

#include "base/threads.h"
#include "client/src/cuda/lender.h"
#include "client/src/link/crash.h"
#include "client/src/link/interruptible_condition.h"
#include "client/src/link/lock.h"
#include "client/src/link/transport.h"
#include "client/src/memory/arena.h"
#include "client/src/memory/gpu_arena.h"
#include "client/src/memory/ledger.h"
#include "client/src/routes/handles.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {

using Clock = std::chrono::steady_clock;

inline constexpr Clock::time_point never = Clock::time_point::max();

// The terms of a call that the broker may keep waiting.
struct Wait {
  Wait(Timeout timeout, const bool& is_closed);

  Clock::time_point deadline;
  bool blocks;  // False if the broker is to answer at once.
  bool ends_on_signal;
  const bool& closed;      // Ends the wait. The connection's lock guards it.
  bool cancelled = false;  // Set once the broker has been told to stop waiting.
};

// A process's one connection to a broker. Every Bus, handle and storage keeps it alive.
//
// One mutex guards everything. No system call that waits is made under it, except in before_fork().
// A waiting caller polls the socket itself, and handles the events of all; further waiters sleep until it
// has. A background thread, the housekeeper, does what is left when no call comes.
//
// Apart from those that lock, methods need the lock held. One that takes it as `Lock&` may release it for a
// while.
//
// Whenever the lock is released or events are handled, the connection may rejoin a broker that has crashed.
// That starts a new era: the calls under way throw Crash, and the arenas are empty.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(base::Fd socket, std::filesystem::path path);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // ---- connection.cpp: calls and waits ----

  void greet();
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // The first is the same across crashes.
  [[nodiscard]] std::uint64_t first_broker_id() const { return first_broker_id_; }
  [[nodiscard]] std::uint64_t broker_id() const { return broker_id_; }
  [[nodiscard]] std::uint64_t era() const { return era_; }
  [[nodiscard]] bool has_feature(std::uint64_t bit) const { return (features_ & bit) != 0; }

  // Throws broker_lost.
  Lock lock_for_call();
  // The same, and unavailable if the broker is too old for CUDA.
  Lock lock_for_cuda();
  Lock lock() { return Lock(mutex_); }
  [[nodiscard]] bool is_lost(const Lock& /*held*/) const { return lost_.has_value(); }
  void throw_if_lost() const;

  // Returns the reply, or throws its failure unless that is about unseen devices. `mentioned` are the
  // storages in the request.
  wire::Reply call(Lock& lock, wire::Request& request, std::span<const SharedStorage> mentioned = {},
                   base::SharedFd descriptor = nullptr);
  // Values that come too late for the caller go back to `source`.
  wire::Reply call(Lock& lock, wire::Request& request, Wait& wait,
                   const std::shared_ptr<Endpoint>& source = nullptr);
  // Returns once the kernel has the whole request.
  void send(Lock& lock, const wire::Request& request, std::span<const SharedStorage> mentioned,
            const Wait& wait);
  // Neither waits nor fails: what the socket does not take now, it is offered later.
  void notify(const wire::Request& request);
  void cancel(proto::RequestId id);
  // Handles the events that have arrived.
  void read_events();
  // Returns once it has heard of every lender that had gone by now.
  void sync(Lock& lock);
  void wake_waiters();

  // ---- connection_state.cpp: what events change ----

  Ledger& ledger(const Lock& /*held*/) { return ledger_; }
  Arena& arena(const Lock& /*held*/) { return arena_; }
  cuda::Arena& device_arena(const Lock& /*held*/) { return device_arena_; }
  cuda::Lender& lender(const Lock& /*held*/) { return *lender_; }
  // Descriptors that a forked child closes.
  std::set<base::Fd*>& unshared_files(const Lock& /*held*/) { return unshared_files_; }

  // Gives up the holds that came with a reply. Values from a queue go back to it.
  void decline(wire::Reply& reply, const Endpoint* source);
  // For a storage that this process no longer uses.
  void give_up(const proto::StorageSpec& spec, std::uint64_t holds) noexcept;
  void free_block(const Arena::Block& block);
  void disown(proto::SegmentId segment);

  std::shared_ptr<Endpoint> open_endpoint(Lock& lock, wire::Open request, const BusState& opener);
  // Returns the descriptor that says when the endpoint is readable.
  int watch_endpoint(Endpoint& endpoint);
  void close_endpoint(const Lock& held, Endpoint& endpoint);
  void close_endpoints_of(const Lock& held, const BusState& opener);
  // The broker hears of it before the closer's next request, which must not satisfy such a wait.
  void end_closed_waits(const Lock& held);
  void end_call_on(Endpoint& endpoint);

  // Every call fails from now on.
  void lose(const Error& reason);
  void lose(const proto::ProtocolError& violation);

  // ---- housekeeper.cpp ----

  // Makes the housekeeper look in soon.
  void note_chore();

  // ---- connection_fork.cpp ----

  // Takes the lock, which one of the other two gives back.
  void before_fork() noexcept;
  void after_fork_in_parent() noexcept;
  void after_fork_in_child() noexcept;

 private:
  struct PendingCall {
    std::optional<wire::Reply> reply;
    bool abandoned = false;  // Its caller has left.
    std::shared_ptr<Endpoint> source;
    Wait* wait = nullptr;         // While its caller waits, and has not cancelled it.
    bool outlasts_crash = false;  // Its reply stays true.
    bool crashed = false;
    std::function<void(const wire::Reply&)> on_reply{};  // For a call that nobody waits for.

    [[nodiscard]] bool is_over() const { return reply || crashed; }
  };
  using PendingCalls = std::map<proto::RequestId, PendingCall>;

  std::uint64_t post(const wire::Request& request, std::span<const SharedStorage> mentioned = {},
                     base::SharedFd descriptor = nullptr);
  void queue_releases();
  void send_queued();
  // Returns whether there was anything to read.
  bool receive_once();
  template <typename Condition>
  bool hear_from_broker(Lock& lock, const Wait& wait, const Condition& done);
  void end_wait(PendingCalls::value_type& pending);
  void await_abandoned_calls(Lock& lock, Wait& wait, const std::shared_ptr<Endpoint>& source);
  wire::Reply take_reply(PendingCalls::iterator pending);

  // False at the deadline, and once the connection is lost.
  template <typename Condition>
  bool wait_until(Lock& lock, Clock::time_point deadline, const Condition& done);
  // The same, but a signal may bring the wait's deadline forward.
  template <typename Condition>
  void wait_until(Lock& lock, Wait& wait, const Condition& done);
  // Sleeps until something may have changed. Returns whether a signal handler ended that.
  bool wait_once(Lock& lock, Clock::time_point deadline);
  // As wait_until(), but gives up only when the broker neither reads nor writes for that long.
  template <typename Condition>
  bool wait_while_moving(Lock& lock, Clock::duration patience, const Condition& done);
  // Sleeps, without the lock, until the flag, the deadline or, if `listening`, the socket. Returns whether a
  // signal handler ended that.
  bool sleep(Lock& lock, EventFlag& flag, bool listening, Clock::time_point deadline);

  void handle(wire::Event& event, base::Fd descriptor);
  void handle_reply(wire::Reply& reply);
  void handle_freed(const wire::Freed& freed);
  void handle_segment(const wire::Segment& segment, base::Fd descriptor);
  void handle_punched(const wire::Pieces& pieces);
  // False if the storage is no loan of this process's.
  bool end_loan(proto::StorageId id);
  Endpoint* find_endpoint(proto::HandleId id);

  static void write_hello(wire::Request& request);

  // connection_rejoin.cpp. False if the broker has gone for good.
  bool rejoin();
  void fail_calls();
  void punch_idle_pieces();
  void register_again();
  void open_again(const std::shared_ptr<Endpoint>& endpoint);
  void call_without_waiting(wire::Request& request, std::function<void(const wire::Reply&)> on_reply);

  void start_housekeeper();
  void stop_housekeeper();
  void keep_house();
  [[nodiscard]] bool may_have_idle_memory() const;
  void trim_when_due(Lock& lock);
  void trim(Lock& lock, std::uint32_t idle_ticks);

  void pass_storages_on();
  void request_fork();
  void become_child();
  static void describe_process(wire::Process& process);

  std::mutex mutex_;
  InterruptibleCondition changes_;
  std::optional<Transport> transport_;  // Absent only once the connection is lost.
  std::optional<Error> lost_;
  std::filesystem::path path_;
  std::uint64_t first_broker_id_ = 0;
  std::atomic<std::uint64_t> broker_id_ = 0;
  std::uint64_t era_ = 0;
  int silent_rejoins_ = 0;
  // While these are open, the broker keeps all that this process had before a crash.
  std::vector<std::shared_ptr<base::Fd>> old_sockets_;
  std::uint64_t features_ = 0;
  bool greeted_ = false;

  bool has_poller_ = false;
  EventFlag poller_signal_;
  proto::RequestId last_request_ = 0;
  PendingCalls calls_;

  Ledger ledger_;
  Arena arena_;
  cuda::Arena device_arena_;
  std::unique_ptr<cuda::Lender> lender_ = std::make_unique<cuda::Lender>();
  proto::HandleId last_handle_ = 0;
  std::map<proto::HandleId, std::shared_ptr<Endpoint>> endpoints_;
  std::size_t watched_endpoints_ = 0;
  std::set<base::Fd*> unshared_files_;

  std::unique_ptr<std::thread> housekeeper_;
  EventFlag housekeeper_signal_;
  bool in_use_ = false;  // Since the housekeeper last looked.
  bool housekeeper_parked_ = false;
  bool stopping_ = false;
  Clock::time_point next_tick_;
  Clock::time_point trim_at_once_until_;

  base::Fd child_socket_;  // During a fork.
};

}  // namespace tensorbus::detail
