#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <vector>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

namespace tensorbus {

namespace detail {
struct HandleOwner;
struct LeaseState;
}  // namespace detail

/// The receiving end of a channel or a subscription. Copies are one handle, which closes with the last.
/// Thread-safe. A receive that fails consumes nothing, except that owner_gone ends the value that it is
/// about.
///
/// Every call can throw broker_lost. It throws closed once this handle is closed, and once the channel is
/// deleted, or finished and empty. It throws owner_gone once a channel that has lost its owner is empty.
class TENSORBUS_API Receiver {
 public:
  class Iterator;

  /// Throws timeout.
  Value recv(Timeout timeout = forever);
  /// Waits for the first value only, and returns 1 to `most` of them. Throws timeout.
  std::vector<Value> recv_many(std::size_t most, Timeout timeout = forever);
  /// Nothing if the queue is empty. A value whose send() had returned is never missed.
  std::optional<Value> try_recv();
  /// Undoes one receive, or the end of one: the values go back to the front of the queue, in this order.
  void put_back(const std::vector<Value>& values);

  /// A descriptor for poll or epoll, readable when try_recv() is worth calling. It belongs to the handle:
  /// do not read or close it.
  int native_handle();

  [[nodiscard]] std::size_t capacity() const;
  /// How many values wait in the queue.
  std::size_t depth();
  /// Ends this handle and its waits, and finishes a channel that it owns. It ends no other handle, and no
  /// tensor.
  void close();

  /// Receives until the stream ends or the handle is closed.
  Iterator begin();
  static std::default_sentinel_t end() { return {}; }

 protected:
  explicit Receiver(std::shared_ptr<detail::HandleOwner> state) : state_(std::move(state)) {}
  [[nodiscard]] detail::HandleOwner& state() const { return *state_; }
  [[nodiscard]] const std::shared_ptr<detail::HandleOwner>& shared_state() const { return state_; }

 private:
  std::shared_ptr<detail::HandleOwner> state_;
};

class TENSORBUS_API Receiver::Iterator {
 public:
  using value_type = Value;
  using difference_type = std::ptrdiff_t;

  const Value& operator*() const { return current_; }
  Iterator& operator++();
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t /*end*/) const { return source_ == nullptr; }

 private:
  friend class Receiver;
  explicit Iterator(Receiver& source) : source_(&source) {}

  Receiver* source_;
  Value current_;
};

/// A value that goes back to the front of its channel unless it is done. Copies are one lease, which fails
/// with the last of them, and with its process. Thread-safe. Only the first of its three endings counts, and
/// none does in a forked child.
class TENSORBUS_API Lease {
 public:
  [[nodiscard]] const Value& value() const;
  /// From 1.
  [[nodiscard]] std::uint32_t attempt() const;

  void done();
  /// After its last attempt, the value moves to the channel NAME.failed, and the broker logs that.
  void fail();
  /// The attempt does not count.
  void put_back();

 private:
  friend class Channel;
  explicit Lease(std::shared_ptr<detail::LeaseState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::LeaseState> state_;
};

/// A bounded first-in first-out queue. Each value goes to one receiver, at most once.
class TENSORBUS_API Channel : public Receiver {
 public:
  /// Waits for room, and returns once the value no longer depends on this process: then that may exit or be
  /// killed. Throws timeout, out_of_memory for a copy, or invalid_argument for a value past a limit. If the
  /// channel ended meanwhile, this handle's next call throws LateRefusal. After a timeout the value was not
  /// sent. If a stopped broker takes part of it and no more, this throws unavailable, and it may yet arrive.
  void send(const Value& value, Timeout timeout = forever);
  void send(const Value& value, const SendOptions& options);
  /// As recv(), for a value that must not be lost with this process. Other handles find the end of a finished
  /// channel only once no value can come back.
  Lease lease(Timeout timeout = forever, std::uint32_t attempts = 3);
  /// Returns once a send on this handle would not wait. Throws timeout.
  void wait_for_room(Timeout timeout = forever);
  /// Returns once the broker has queued all that this handle sent. Throws LateRefusal if it refused any.
  void flush();
  /// Ends the stream for everyone: receivers drain it and then get closed, and senders get closed.
  void finish();
  /// As close(), but as if this process had died: a channel that it owns has lost its owner.
  void abort();
  /// Tells this channel from earlier and later ones of its name. See Bus::rejoin().
  [[nodiscard]] std::uint64_t serial() const;

 private:
  friend class Bus;
  explicit Channel(std::shared_ptr<detail::HandleOwner> opened) : Receiver(std::move(opened)) {}
};

/// One subscriber's own queue of a topic. It goes when the handle does. In a forked child it is closed.
class TENSORBUS_API Subscription : public Receiver {
 public:
  /// How many values had been dropped from this queue at the last receive.
  [[nodiscard]] std::uint64_t dropped() const;

 private:
  friend class Bus;
  explicit Subscription(std::shared_ptr<detail::HandleOwner> opened) : Receiver(std::move(opened)) {}
};

}  // namespace tensorbus
