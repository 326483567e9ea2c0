#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <tensorbus/storage.h>

namespace tensorbus {

/// A readonly cpu storage of a bus, mapped copy-on-write, for a library that has no readonly tensors.
///
/// It starts with the stored bytes, and takes memory only for the pages that are written. A write is seen
/// through this object alone. It keeps the storage alive, and needs no broker. Thread-safe.
class TENSORBUS_API PrivatePages {
 public:
  /// Whether the storage is readonly, in host memory, and on a bus.
  static bool can_map(const Storage& storage);

  /// Throws invalid_argument unless can_map(), and out_of_memory if the process has no room for a mapping.
  explicit PrivatePages(Storage storage);
  PrivatePages(const PrivatePages&) = delete;
  PrivatePages& operator=(const PrivatePages&) = delete;
  ~PrivatePages();

  [[nodiscard]] const Storage& storage() const { return storage_; }
  /// The storage's first byte.
  [[nodiscard]] std::byte* data() const { return data_.get(); }
  /// Whether any of these bytes differs from the stored one. Throws invalid_argument past the storage's end.
  [[nodiscard]] bool is_written(std::uint64_t offset, std::uint64_t bytes) const;

 private:
  Storage storage_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace tensorbus
