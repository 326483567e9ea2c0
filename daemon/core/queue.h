#pragma once

#include <deque>
#include <limits>
#include <set>
#include <utility>

#include "daemon/core/records.pb.h"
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
  void set_capacity(std::uint64_t capacity) { state_.capacity = capacity; }
  void clear() { state_.values.clear(); }

  // If this call is waiting, answers it with no values.
  void dismiss(Call call);
  // Refuses the waiting receivers that `which` picks, and returns how many.
  std::size_t refuse_receivers(const std::function<bool(const Receiver&)>& which, const Error& reason);

  // Reports the handle as readable once, as soon as there is a value.
  void arm(HandleKey watcher);
  void disarm(HandleKey watcher) { state_.armed.erase(watcher); }
  [[nodiscard]] bool is_armed(HandleKey watcher) const { return state_.armed.contains(watcher); }
  void wake_watchers();

  [[nodiscard]] const std::deque<Entry>& values() const { return state_.values; }
  [[nodiscard]] std::uint64_t capacity() const { return state_.capacity; }
  [[nodiscard]] std::uint64_t room(const SharedLimit& sender) const;
  [[nodiscard]] SharedLimit payer(const SharedLimit& sender) const {
    return state_.subscriber ? state_.subscriber : sender;
  }
  // The limit that makes this sender wait, or null.
  [[nodiscard]] const ClientLimit* brake(const SharedLimit& sender) const;

  void save(Saver& saver, journal::Route::Queue& saved) const;
  // For a queue that has been made with the saved capacity, overflow and subscriber.
  void restore(Restorer& restorer, const journal::Route::Queue& saved);

 private:
  void serve();

  struct State {
    std::uint64_t capacity;
    bool drops_oldest;
    SharedLimit subscriber;
    std::deque<Entry> values{};
    std::deque<Receiver> receivers{};
    std::set<HandleKey> armed{};
    std::uint64_t dropped = 0;
  };

  Storages& storages_;
  Outbox& outbox_;
  State state_;
};

}  // namespace tensorbus::core
