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

  struct Entry {
    SharedBundle bundle;
    LimitCharge charge;
  };

  static constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

  // A subscriber pays for what waits in its queue, so that it cannot use up a publisher's allowance. In a
  // channel, which has no `subscriber`, each value's sender pays.
  Queue(std::uint64_t capacity, bool drops_oldest, SharedLimit subscriber, Storages& storages,
        Outbox& outbox);

  // Never refuses: credit is what keeps senders within the capacity. Returns how many values it dropped.
  std::uint64_t push(SharedBundle bundle, const SharedLimit& sender);
  void push_front(std::span<const SharedBundle> bundles, const SharedLimit& sender);
  // Receivers are served in the order in which they came.
  void receive(const Receiver& receiver);
  void set_capacity(std::uint64_t capacity) { capacity_ = capacity; }
  void clear() { values_.clear(); }

  // If this call is waiting, answers it with no values.
  void dismiss(Call call);
  // Refuses the waiting receivers that `which` picks, and returns how many.
  std::size_t refuse_receivers(const std::function<bool(const Receiver&)>& which, const Error& reason);

  // Reports the handle as readable once, as soon as there is a value.
  void arm(HandleKey watcher);
  void disarm(HandleKey watcher) { armed_.erase(watcher); }
  void wake_watchers();

  [[nodiscard]] const std::deque<Entry>& values() const { return values_; }
  [[nodiscard]] std::uint64_t capacity() const { return capacity_; }
  [[nodiscard]] std::uint64_t room(const SharedLimit& sender) const;
  [[nodiscard]] const SharedLimit& payer(const SharedLimit& sender) const {
    return subscriber_ ? subscriber_ : sender;
  }
  // The meter whose limit makes this sender wait, or null.
  [[nodiscard]] const ClientLimit* brake(const SharedLimit& sender) const;

 private:
  friend class journal::Saver;
  friend class journal::Restorer;

  void serve();

  std::uint64_t capacity_;
  bool drops_oldest_;
  SharedLimit subscriber_;
  Storages& storages_;
  Outbox& outbox_;
  std::deque<Entry> values_;
  std::deque<Receiver> receivers_;
  std::set<HandleKey> armed_;
  std::uint64_t dropped_ = 0;
};

}  // namespace tensorbus::core
