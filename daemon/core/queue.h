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
  // channel, which has no `subscriber`, each value's sender pays. `number` is the journal's name for it.
  Queue(std::uint64_t number, std::uint64_t capacity, bool drops_oldest, SharedLimit subscriber,
        Storages& storages, Outbox& outbox, Recorder& recorder);

  // Never refuses: credit is what keeps senders within the capacity. Returns how many values it dropped.
  std::uint64_t push(SharedBundle bundle, const SharedLimit& sender);
  void push_front(std::span<const SharedBundle> bundles, const SharedLimit& sender);
  // Receivers are served in the order in which they came.
  void receive(const Receiver& receiver);
  // The oldest value, which must exist.
  SharedBundle take() { return pop(records::Move::take); }
  void clear();

  // If this call is waiting, answers it with no values.
  void dismiss(Call call);
  // Refuses the waiting receivers that `which` picks, and returns how many.
  std::size_t refuse_receivers(const std::function<bool(const Receiver&)>& which, const Error& reason);

  // Reports the handle as readable once, as soon as there is a value.
  void arm(HandleKey watcher);
  void disarm(HandleKey watcher) { state_.armed.erase(watcher); }
  void wake_watchers();

  [[nodiscard]] std::uint64_t number() const { return number_; }
  [[nodiscard]] const std::deque<Entry>& values() const { return state_.values; }
  [[nodiscard]] bool has_waiters() const { return !state_.receivers.empty() || !state_.armed.empty(); }
  [[nodiscard]] std::uint64_t capacity() const { return state_.capacity; }
  [[nodiscard]] std::uint64_t room(const SharedLimit& sender) const;
  [[nodiscard]] SharedLimit payer(const SharedLimit& sender) const {
    return state_.subscriber ? state_.subscriber : sender;
  }
  // The limit that makes this sender wait, or null.
  [[nodiscard]] const ClientLimit* brake(const SharedLimit& sender) const;

  void save(Recorder& recorder) const;
  // For a queue that has been made with the saved capacity, overflow and subscriber.
  void restore(Restorer& restorer, const Snapshot::Queue& saved);

 private:
  void serve();
  SharedBundle pop(records::Move::Kind how);
  void record(Recorder& recorder, records::Move::Kind kind, const Entry* entry = nullptr) const;

  struct State {
    std::uint64_t capacity;
    bool drops_oldest;
    SharedLimit subscriber;
    std::deque<Entry> values{};
    std::deque<Receiver> receivers{};
    std::set<HandleKey> armed{};
    std::uint64_t dropped = 0;
  };

  std::uint64_t number_;
  Storages& storages_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
