#include "client/src/session/housekeeper.h"

#include "base/threads.h"

namespace tensorbus::detail {

void Housekeeper::drop_storage(proto::StorageId id, std::uint64_t shared_bytes) noexcept {
  constexpr std::size_t urgent_count = 2048;
  std::unique_lock held(mutex_);
  drops_.storages.push_back(id);
  drops_.shared_bytes += shared_bytes;
  announce_drop(held,
                drops_.shared_bytes >= StorageHome::urgent_bytes || drops_.storages.size() >= urgent_count);
}

// Process A drops the last handle of a finished channel, and tells B by some other means. B opens that name,
// and expects a new channel. If A's close were still to be sent, B would join the old one and find it ended.
void Housekeeper::drop_handle(proto::HandleId id, Handle::Ending ending) noexcept {
  std::unique_lock held(mutex_);
  drops_.handles.emplace_back(id, ending);
  announce_drop(held, true);
}

void Housekeeper::announce_drop(std::unique_lock<std::mutex>& held, bool is_urgent) noexcept try {
  // A forked child has no thread until its first call, and a drop alone should not start one.
  if ((is_urgent || !thread_) && !ConnectionMutex::is_any_held_by_this_thread()) {
    held.unlock();
    if (send_drops()) return;
    held.lock();
  }
  has_chores_ = true;
  if (is_urgent || is_parked_) flag_.raise();
  start();
} catch (const Error&) {
  // The next call tries again, and can report the failure.
}

bool Housekeeper::send_drops() {
  const Lock lock(link_.mutex());
  apply_drops();
  if (link_.is_lost()) return true;
  memory_.queue_releases();
  link_.transport().send_queued();
  return !link_.transport().has_backlog();
}

void Housekeeper::note_chore() {
  const std::lock_guard held(mutex_);
  has_chores_ = true;
  if (is_parked_) flag_.raise();
}

void Housekeeper::wake() {
  const std::lock_guard held(mutex_);
  flag_.raise();
}

void Housekeeper::note_call() {
  {
    const std::lock_guard held(mutex_);
    start();
    has_chores_ = true;
    std::swap(drops_, taken_);
  }
  apply_taken();
}

void Housekeeper::apply_drops() {
  {
    const std::lock_guard held(mutex_);
    std::swap(drops_, taken_);
  }
  apply_taken();
}

void Housekeeper::apply_taken() {
  for (const proto::StorageId id : taken_.storages) memory_.note_dropped(id);
  if (memory_.releases.count() > 0) memory_.releases.add_bytes(taken_.shared_bytes);
  for (const auto& [id, ending] : taken_.handles) handles_.close(id, ending);
  taken_.storages.clear();
  taken_.handles.clear();
  taken_.shared_bytes = 0;
}

void Housekeeper::start() {
  if (!thread_ && !is_stopped_)
    thread_ = std::make_unique<std::thread>(base::start_lasting_thread("tensorbus", [this] { run(); }));
}

bool Housekeeper::stop() {
  {
    const std::lock_guard held(mutex_);
    is_stopped_ = true;
    if (thread_ && flag_.descriptor() < 0) return false;
    flag_.raise();
  }
  if (thread_) thread_->join();
  return true;
}

void Housekeeper::run() {
  const Lock lock(link_.mutex());
  while (!link_.is_lost()) {
    apply_drops();
    memory_.queue_releases();
    link_.read_events();
    link_.do_loops_chores();
    trimmer_.trim_if_due();
    if (!link_.is_lost() && !rest(trimmer_.is_in_a_hurry(), trimmer_.next_deadline())) return;
  }
  // A caller whose reply came before the loss still needs the segments of that reply.
  while (!link_.calls().empty()) {
    if (!rest(true, never)) return;
  }
  apply_drops();
  trimmer_.trim_all();
  memory_.segments = {};
  // GPU memory that was lent and never sent still goes back to its allocator.
  while (rest(false, never)) apply_drops();
}

// While calls are being made, it looks in by the clock and leaves the socket to the callers. A second thread
// that each message woke would slow them all.
bool Housekeeper::rest(bool is_busy, Clock::time_point deadline) {
  constexpr std::chrono::milliseconds busy_period{10};
  {
    const std::lock_guard held(mutex_);
    is_busy = std::exchange(has_chores_, false) || is_busy;
    is_parked_ = !is_busy;
  }
  link_.rest(flag_, !is_busy || handles_.is_any_watched(), is_busy ? Clock::now() + busy_period : deadline);
  const std::lock_guard held(mutex_);
  is_parked_ = false;
  flag_.clear();
  return !is_stopped_;
}

void Housekeeper::after_fork_in_child() {
  mutex_.unlock();
  // The thread does not exist here, so its object can be neither joined nor destroyed as it is.
  if (thread_) std::construct_at(thread_.get());
  thread_.reset();
  is_parked_ = false;
  // The table of storages has found these dead by itself.
  drops_.storages.clear();
  is_stopped_ = true;
  flag_.after_fork_in_child();
  is_stopped_ = false;
}

}  // namespace tensorbus::detail
