#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <tensorbus/export.h>
#include <tensorbus/storage_kind.h>

namespace tensorbus {

namespace detail {
struct Access;
struct StorageState;
}  // namespace detail

/// Where a new tensor goes.
class Device {
 public:
  static constexpr Device cpu() { return Device(StorageKind::cpu); }
  static constexpr Device meta() { return Device(StorageKind::meta); }

  [[nodiscard]] constexpr StorageKind kind() const { return kind_; }
  bool operator==(const Device&) const = default;

 private:
  constexpr explicit Device(StorageKind kind) : kind_(kind) {}

  StorageKind kind_;
};

/// Bytes with an identity, and no dtype or shape. Copies of this object are one storage, and keep it alive,
/// whatever becomes of the Bus, the broker or the process that made it. Thread-safe.
class TENSORBUS_API Storage {
 public:
  /// 32 hexadecimal digits, the same in every process and never used again. Nothing for private memory.
  [[nodiscard]] std::optional<std::string> id() const;
  [[nodiscard]] StorageKind kind() const;
  [[nodiscard]] std::uint64_t size_bytes() const;
  [[nodiscard]] bool readonly() const;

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
