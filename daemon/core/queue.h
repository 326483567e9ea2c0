#pragma once

#include <deque>
#include <limits>
#include <set>
#include <utility>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// A handle is numbered by the peer that opened it.
using HandleKey = std::pair<PeerId, HandleId>;

// The values of one channel or one subscriber, and the receivers that wait for them.
class Queue {
 public:
  struct Receiver {
    Call call;
    HandleId handle;
    std::uint64_t most;
  };

  static constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

  Queue(std::uint64_t capacity, bool drops_oldest, Storages& storages, Outbox& outbox);

  // Never refuses: credit is what keeps senders within the capacity.
  void push(SharedBundle bundle);
  void push_front(std::span<const SharedBundle> bundles);
  // Receivers are served in the order in which they came.
  void receive(const Receiver& receiver);
  void clear() { values_.clear(); }

  // If this call is waiting, answers it with no values.
  void dismiss(Call call);
  // Refuses the waiting receivers that `which` picks, and returns how many.
  std::size_t refuse_receivers(const std::function<bool(const Receiver&)>& which, const Error& reason);

  // Reports the handle as readable once, as soon as there is a value.
  void arm(HandleKey watcher);
  void disarm(HandleKey watcher) { armed_.erase(watcher); }
  void wake_watchers();

  [[nodiscard]] const std::deque<SharedBundle>& values() const { return values_; }
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }
  [[nodiscard]] std::uint64_t room() const;

 private:
  void serve();

  std::uint64_t capacity_;
  bool drops_oldest_;
  Storages& storages_;
  Outbox& outbox_;
  std::deque<SharedBundle> values_;
  std::deque<Receiver> receivers_;
  std::set<HandleKey> armed_;
  std::uint64_t dropped_ = 0;
};

}  // namespace tensorbus::core
