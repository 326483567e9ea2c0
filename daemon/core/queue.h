#pragma once

#include <deque>
#include <limits>
#include <set>
#include <utility>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// A handle is numbered by the peer that opened it.
using HandleKey = std::pair<PeerId, HandleId>;

struct QueueObserver;

// The values of one channel, service, inbox or subscriber, and the receivers that wait for them.
class Queue {
 public:
  struct Receiver {
    Call call;
    HandleId handle;
    std::uint64_t most;
    std::uint32_t most_attempts = 0;  // Unless it is 0, the value is leased.
    bool on_any_device = false;
  };

  struct Entry {
    SharedBundle bundle;
    LimitCharge charge;
  };

  static constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

  struct Terms {
    std::uint64_t capacity;
    bool drops_oldest = false;
    // A subscriber pays for what waits in its queue, so that it cannot use up a publisher's allowance. In a
    // channel, which has none, each value's sender pays.
    SharedLimit subscriber = nullptr;
    QueueObserver* observer = nullptr;
  };

  // `number` is the journal's name for it.
  Queue(std::uint64_t number, Terms terms, Storages& storages, Outbox& outbox, Recorder& recorder);

  // Never refuses: credit is what keeps senders within the capacity. Returns how many values it dropped.
  std::uint64_t push(SharedBundle bundle, const SharedLimit& sender);
  void push_front(std::span<const SharedBundle> bundles, const SharedLimit& sender);
  // These two are for a value that is paid for already.
  void push_back(Entry value);
  void push_front(Entry value);
  // Receivers are served in the order in which they came.
  void receive(const Receiver& receiver);
  // The oldest value, which must exist.
  SharedBundle take() { return pop(records::Move::take).bundle; }
  // Returns how many.
  std::size_t erase_if(const std::function<bool(const Bundle&)>& which);
  void clear();
  void set_capacity(std::uint64_t capacity);

  // If this call is waiting, answers it with no values.
  void dismiss(Call call);
  // Refuses the waiting receivers whose handles `which` picks, and returns how many.
  std::size_t refuse_receivers(const std::function<bool(HandleKey)>& which, const Error& reason);

  // Reports the handle as readable once, as soon as there is a value.
  void arm(HandleKey watcher);
  void disarm(HandleKey watcher) { state_.armed.erase(watcher); }
  // If it is armed.
  void wake(HandleKey watcher);
  void wake_watchers(const std::function<bool(HandleKey)>& which = nullptr);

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
  void put(records::Move::Kind where, Entry value);
  Entry pop(records::Move::Kind how);
  void record_terms(Recorder& recorder) const;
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
  QueueObserver* observer_;
  Storages& storages_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

// It is told of each value that enters its queue, and that leaves. It must not call that queue.
struct QueueObserver {
  virtual ~QueueObserver() = default;

  virtual void on_enter(const Bundle& bundle) = 0;
  virtual void on_leave(const Bundle& bundle) = 0;
  // After on_leave(), for a value that goes to a receiver.
  virtual void on_delivery(const Queue::Receiver& receiver, Queue::Entry value) = 0;
};

}  // namespace tensorbus::core
