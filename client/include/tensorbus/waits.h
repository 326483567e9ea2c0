#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <tensorbus/export.h>
#include <tensorbus/options.h>

// For a runtime that has its own way to wait, as Python has with its signal handlers and asyncio.
namespace tensorbus {

class Bus;

namespace detail {
struct PollerState;
struct PendingState;
}  // namespace detail

/// While a call in the main thread waits for the broker, it runs `check` every 50 ms, with no lock. If that
/// returns true, the call throws interrupted, and may or may not have taken effect. A wait with
/// Timeout::or_signal() has no need of it.
TENSORBUS_API void set_interrupt_check(bool (*check)());

/// Tells an event loop which of its Pending calls are worth another try. It is for one thread of one process.
class TENSORBUS_API Poller {
 public:
  struct Woken {
    std::vector<std::uint64_t> tokens;
    bool has_all = false;  ///< Every call is worth another try.
  };

  explicit Poller(const Bus& bus);

  /// A descriptor that is readable when take() is worth calling.
  [[nodiscard]] int native_handle() const;
  /// Whether it is for the connection that this Bus has.
  [[nodiscard]] bool serves(const Bus& bus) const;
  /// A send in a Scope returns at once. This tells whether the kernel has yet to take some of it.
  [[nodiscard]] bool has_output() const;
  /// It never waits.
  Woken take();

 private:
  friend class Pending;
  std::shared_ptr<detail::PollerState> state_;
};

/// A call that no thread waits for: a receive, a lease, a get, a wait for room, a send, or a wait for an
/// answer.
///
/// Make the call in a Scope, with timeout(). Where it would wait for the broker, it throws would_block. If it
/// is_parked() then, make it again in the same way once the Poller has given this token. Otherwise it needs
/// memory that takes a wait: put the value on the bus in another thread.
class TENSORBUS_API Pending {
 public:
  /// It lasts for one call of this thread.
  class TENSORBUS_API Scope {
   public:
    explicit Scope(Pending& pending);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };

  /// Unless it `waits`, it is as a call with no_wait.
  Pending(Poller& poller, std::uint64_t token, bool waits);
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending();

  [[nodiscard]] Timeout timeout() const;
  [[nodiscard]] bool is_parked() const;
  /// As when a timeout is up: the broker then answers at once.
  void end_wait();
  /// Gives the call up. What it has brought, or may yet bring, goes back.
  void cancel();
  /// A call that the broker answers once it has read all earlier ones. It makes its own Scope.
  void ping();

 private:
  std::unique_ptr<detail::PendingState> state_;
};

}  // namespace tensorbus
