#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "client/src/memory/trimmer.h"
#include "client/src/routes/handles.h"

namespace tensorbus::detail {

// A connection's background thread, which does what is left when no call comes: it sends releases, trims
// memory and keeps watched handles up to date. It sleeps without a timer when there is nothing to do.
//
// A destructor leaves a note here, and the next call or this thread acts on it. The dropping thread acts on
// an urgent note itself, unless it has a connection's lock already. So a tensor or a handle may be dropped
// anywhere.
class Housekeeper {
 public:
  Housekeeper(Memory& memory, Handles& handles, Trimmer& trimmer)
      : link_(memory.link), memory_(memory), handles_(handles), trimmer_(trimmer) {}

  // Any thread may call these four, with or without the connection's lock.
  void drop_storage(proto::StorageId id, std::uint64_t shared_bytes) noexcept;
  void drop_handle(proto::HandleId id, Handle::Ending ending = Handle::Ending::clean) noexcept;
  // Makes it look in within a few milliseconds.
  void note_chore();
  void wake();

  // Starts the thread if need be, and acts on what has been dropped. Throws Error.
  void note_call() REQUIRES(connection_lock);
  void apply_drops() REQUIRES(connection_lock);
  // False if the socket is full.
  bool send_drops() EXCLUDES(connection_lock);
  // Returns once the thread has ended. False if the program has closed the descriptor that wakes it.
  bool stop() EXCLUDES(connection_lock);

  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  // Throws Error, and then it never runs.
  void after_fork_in_child();

 private:
  struct Drops {
    std::vector<proto::StorageId> storages;
    std::vector<std::pair<proto::HandleId, Handle::Ending>> handles;
    std::uint64_t shared_bytes = 0;
  };

  // These two need mutex_, and the second may release it.
  void start();
  void announce_drop(std::unique_lock<std::mutex>& held, bool is_urgent) noexcept;

  void run();
  // False once it is to stop.
  bool rest(bool is_busy, Clock::time_point deadline) REQUIRES(connection_lock);
  void apply_taken() REQUIRES(connection_lock);

  Link& link_;
  Memory& memory_;
  Handles& handles_ GUARDED_BY(connection_lock);
  Trimmer& trimmer_;
  Drops taken_ GUARDED_BY(connection_lock);  // It trades places with drops_, so that neither allocates again.

  std::mutex mutex_;  // It guards the rest. No other lock is taken under it.
  Drops drops_;
  std::unique_ptr<std::thread> thread_;
  EventFlag flag_;
  bool has_chores_ = false;  // Since it last looked.
  bool is_parked_ = false;   // It will not look in unless it is woken.
  bool is_stopped_ = false;
};

}  // namespace tensorbus::detail
