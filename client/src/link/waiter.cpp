#include "client/src/link/waiter.h"

#include <poll.h>

#include <algorithm>
#include <array>

namespace tensorbus::detail {

bool Waiter::poll(const Transport& transport, Clock::time_point deadline, bool is_due_soon) {
  has_poller_ = true;
  const bool signalled = poll_beside(poller_flag_, &transport, deadline, is_due_soon);
  poller_flag_.clear();
  has_poller_ = false;
  return signalled;
}

bool Waiter::poll_beside(const EventFlag& flag, const Transport* transport, Clock::time_point deadline,
                         bool is_due_soon) {
  constexpr std::chrono::milliseconds retry_period{2};
  std::array<pollfd, 2> watched{{{flag.descriptor(), POLLIN, 0}, {-1, 0, 0}}};
  if (transport != nullptr) watched[1] = transport->interest();
  if (transport != nullptr && transport->must_retry())
    deadline = std::min(deadline, Clock::now() + retry_period);
  if (transport != nullptr && watched[1].fd < 0) deadline = Clock::now();
  timespec left{};
  if (deadline != never) left = base::to_timespec(std::max(deadline - Clock::now(), Clock::duration::zero()));
  bool signalled = false;
  const auto sleep = [&] {
    signalled = ppoll(watched.data(), watched.size(), deadline == never ? nullptr : &left, nullptr) < 0;
  };
  if (is_due_soon) {
    yielder_.wait(
        mutex_, deadline, [&] { return ::poll(watched.data(), watched.size(), 0) > 0; }, sleep);
  } else {
    const Unlocked unlocked(mutex_);
    sleep();
  }
  return signalled;
}

bool Waiter::sleep(Clock::time_point deadline, const Condition& done) {
  const auto sleeper = sleepers_.emplace(sleepers_.end(), done);
  const bool signalled = sleeper->woken.wait(mutex_, deadline);
  sleepers_.erase(sleeper);
  return signalled;
}

// A sleeper that leaves instead of polling calls this in turn.
void Waiter::pass_polling_on() {
  if (!has_poller_ && !sleepers_.empty()) sleepers_.front().woken.notify_all();
}

void Waiter::wake_finished() {
  for (Sleeper& sleeper : sleepers_) {
    if (sleeper.done()) sleeper.woken.notify_all();
  }
}

void Waiter::note_change() {
  wake_finished();
  if (has_poller_) poller_flag_.raise();
}

void Waiter::wake_all() {
  for (Sleeper& sleeper : sleepers_) sleeper.woken.notify_all();
  if (has_poller_) poller_flag_.raise();
}

void Waiter::after_fork_in_child() {
  has_poller_ = false;
  sleepers_.clear();
  poller_flag_.after_fork_in_child();
}

}  // namespace tensorbus::detail
