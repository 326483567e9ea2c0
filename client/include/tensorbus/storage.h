#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <tensorbus/device.h>
#include <tensorbus/export.h>

namespace tensorbus {

namespace detail {
struct Access;
struct StorageState;
}  // namespace detail

/// Bytes with an identity, and no dtype or shape. Copies of this object are one storage, and keep it alive,
/// whatever becomes of the Bus, the broker or, unless it is borrowed, the process that made it. Thread-safe.
class TENSORBUS_API Storage {
 public:
  /// 32 hexadecimal digits, the same in every process and never used again. Nothing for private memory,
  /// and for a meta twin that has not been sent.
  [[nodiscard]] std::optional<std::string> id() const;
  [[nodiscard]] StorageKind kind() const;
  /// A meta storage can grow. No other size ever changes.
  [[nodiscard]] std::uint64_t size_bytes() const;
  [[nodiscard]] bool readonly() const;

  /// Throws unavailable for a GPU that this process does not see, which only Bus::inspect() can bring.
  [[nodiscard]] Device device() const;
  /// A cuda storage's GPU, as `nvidia-smi -L` names it. It is the same in every process.
  [[nodiscard]] std::optional<std::string> device_uuid() const;
  /// Whether it comes from Bus::borrow(), and so lasts only as long as the process that called that.
  [[nodiscard]] bool borrowed() const;
  /// False once a borrowed storage's lender has gone, and for a cuda storage in a forked child. Its bytes
  /// must not be used then. For a borrowed storage this asks the broker, and can throw broker_lost.
  [[nodiscard]] bool is_valid() const;

  /// Page-locks a cpu storage on the bus, so that any GPU copies it directly. `device` is one that this
  /// process uses. The lock serves later storages of the same size and place too, so reused memory is locked
  /// once. Returns false for a storage that is readonly, under a page, private or not cpu. Throws
  /// unavailable.
  bool pin(Device device) const;  // NOLINT(modernize-use-nodiscard)

  /// Whether the two are one storage. In one process, that is so whenever their ids are equal.
  bool operator==(const Storage&) const = default;

 private:
  friend struct detail::Access;
  friend struct std::hash<Storage>;
  explicit Storage(std::shared_ptr<detail::StorageState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::StorageState> state_;
};

}  // namespace tensorbus

template <>
struct std::hash<tensorbus::Storage> {
  std::size_t operator()(const tensorbus::Storage& storage) const noexcept {
    return std::hash<const void*>()(storage.state_.get());
  }
};
