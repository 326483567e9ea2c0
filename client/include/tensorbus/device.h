#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string>
#include <string_view>

#include <tensorbus/export.h>
#include <tensorbus/limits.h>
#include <tensorbus/storage_kind.h>

struct CUstream_st;

namespace tensorbus {

/// Where a tensor's bytes are.
class TENSORBUS_API Device {
 public:
  static constexpr Device cpu() { return {StorageKind::cpu, 0}; }
  static constexpr Device meta() { return {StorageKind::meta, 0}; }
  /// The index is this process's, as cudaSetDevice takes it. Another process may know the GPU by another.
  static constexpr Device cuda(int index = 0) { return {StorageKind::cuda, index}; }
  /// A device that the bus has no memory on, such as "xpu" or "vulkan", for a meta view to stand for. Its
  /// kind() is meta. Throws invalid_argument unless `type` is up to 16 lower-case letters, digits and
  /// underscores.
  static Device other(std::string_view type, int index = no_index);
  static constexpr int no_index = -1;

  [[nodiscard]] constexpr bool is_other() const { return other_type_.front() != 0; }
  /// "cpu", "cuda", "meta", or what other() was given.
  [[nodiscard]] std::string type() const;
  /// As torch spells it, such as "cpu" or "cuda:1".
  [[nodiscard]] std::string name() const;
  [[nodiscard]] constexpr StorageKind kind() const { return kind_; }
  [[nodiscard]] constexpr int index() const { return index_; }
  auto operator<=>(const Device&) const = default;

 private:
  constexpr Device(StorageKind kind, int index) : kind_(kind), index_(index) {}

  StorageKind kind_;
  int index_;
  std::array<char, max_device_type_bytes> other_type_{};
};

/// What a sending call waits for if its value has cuda tensors, so that the receiver sees the writes that are
/// queued there. A cudaStream_t or a CUstream converts to one.
class Stream {
 public:
  /// The legacy default stream of each GPU that the value lies on.
  constexpr Stream() = default;
  constexpr Stream(CUstream_st* handle) : handle_(handle) {}  // NOLINT(google-explicit-constructor)

  /// For a caller that has waited for its writes itself.
  static constexpr Stream none() {
    Stream stream;
    stream.handle_ = std::nullopt;
    return stream;
  }

  [[nodiscard]] constexpr std::optional<CUstream_st*> handle() const { return handle_; }

 private:
  std::optional<CUstream_st*> handle_{nullptr};
};

}  // namespace tensorbus
