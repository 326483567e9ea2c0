#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include <tensorbus/device.h>

namespace tensorbus {

class Value;

/// Is called from the calling thread, again and again, while bytes are copied. It may throw to end the call.
using OnProgress = std::function<void(std::uint64_t copied_bytes, std::uint64_t total_bytes)>;

/// How long to wait. Any std::chrono duration converts to one. A negative one does not wait.
class Timeout {
 public:
  template <typename Rep, typename Period>
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr Timeout(std::chrono::duration<Rep, Period> duration) : seconds_(duration) {}

  /// Nothing if it is endless, as any wait of over a century is.
  [[nodiscard]] constexpr std::optional<std::chrono::nanoseconds> duration() const {
    if (seconds_ > std::chrono::years(100)) return std::nullopt;
    if (seconds_.count() > 0) return std::chrono::ceil<std::chrono::nanoseconds>(seconds_);
    return std::chrono::nanoseconds(0);
  }

  /// The same, but a wait in which a signal handler may have run in the waiting thread ends early, as if its
  /// time were up. So a runtime that defers signals, as Python does, can handle them and wait again.
  [[nodiscard]] constexpr Timeout or_signal() const {
    Timeout shorter = *this;
    shorter.ends_on_signal_ = true;
    return shorter;
  }
  [[nodiscard]] constexpr bool ends_on_signal() const { return ends_on_signal_; }

 private:
  std::chrono::duration<double> seconds_;
  bool ends_on_signal_ = false;
};

inline constexpr Timeout no_wait = std::chrono::seconds(0);
inline constexpr Timeout forever = std::chrono::seconds::max();

/// What a sending call does with cpu and cuda tensors. A meta storage is never copied.
enum class Copy : std::uint8_t {
  if_needed,  ///< Copies those that are private or another broker's. The rest are shared.
  always,     ///< Takes a snapshot of all.
  never,      ///< Throws invalid_argument where it would have to copy.
};

struct SendOptions {
  Timeout timeout = forever;  ///< For room in the queue.
  Copy copy = Copy::if_needed;
  Stream stream{};
};

struct ChannelOptions {
  std::optional<std::size_t> capacity{};
  /// The channel starts empty, and ends with this handle or its process. Its capacity becomes the one given.
  bool owned = false;
  /// Whether an owner finishes the channel if it goes without close(), and no exception is on its way.
  bool finishes_when_dropped = true;
};

struct CallOptions {
  Timeout timeout = forever;
  /// How often the request is sent again if its worker is lost. It may then be carried out more than once.
  std::uint32_t retries = 0;
  Copy copy = Copy::if_needed;
  Stream stream{};
};

struct PutOptions {
  /// Takes a snapshot that the kernel seals against writing, under new storage ids.
  /// Storages that are sealed already are shared as they are. On a GPU, a write is an illegal access.
  bool readonly = false;
  Copy copy = Copy::if_needed;
  /// Any text, which get_versioned() returns beside the value.
  std::string metadata{};
  OnProgress on_progress{};
  Stream stream{};
  /// If it is a GPU, the value's cpu tensors are copied there.
  Device upload_to = Device::cpu();
  /// get_or_create() with this tag takes the value, and does not make it anew.
  std::optional<std::string> tag{};
  /// For a readonly value that can be made again. When the quota is short, the broker deletes such names that
  /// nothing else holds, least recently used first.
  bool evictable = false;
  /// A folder that has a copy of the name. The broker only keeps this text, for Bus::describe().
  std::string cache{};
};

struct SealOptions {
  Stream stream{};
  /// An earlier version of the value. The snapshot shares those of its readonly storages that have not
  /// changed, but only from a segment of which at least half then stays in use. It copies all else.
  const Value* previous = nullptr;
  Device upload_to = Device::cpu();  ///< As in PutOptions.
};

struct CreateOptions {
  /// A value that was not made under this tag is made anew. With no tag, any value will do.
  std::optional<std::string> tag{};
  bool readonly = false;
  Timeout timeout = forever;  ///< For another caller's make().
  Stream stream{};
  std::uint64_t newer_than = 0;  ///< A value of this version or an older one is made anew.
};

/// What happens to a value that is published while a subscriber's queue is full.
enum class Overflow : std::uint8_t {
  drop_oldest,
  block,  ///< The publisher waits.
};

/// An option that has no default: leaving it out does not compile.
template <typename T>
struct Required {
  constexpr Required(T given) : value(given) {}  // NOLINT(google-explicit-constructor)

  T value;
};

struct SubscribeOptions {
  std::size_t capacity = 4;
  /// One choice loses values, and the other lets this subscriber hold up every publisher.
  Required<Overflow> overflow;
};

struct TicketOptions {
  std::uint64_t uses = 1;
  Timeout ttl = forever;
  Timeout linger = std::chrono::seconds(300);  ///< How long it outlasts this process's connection.
  Copy copy = Copy::if_needed;
  Stream stream{};
  /// From Bus::watch_pipe(), for a ticket that is written to that pipe alone. It then ends as soon as no
  /// process has the pipe open for reading.
  std::uint64_t pipe = 0;
  /// Once it is used up or has expired, it holds nothing, but still redeems while something else holds all
  /// its storages. The broker keeps the latest 64 MiB of such tickets, and 1 MiB of those that had a pipe.
  bool lasts_while_held = false;
};

}  // namespace tensorbus
