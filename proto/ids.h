#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tensorbus/storage_kind.h>

namespace tensorbus::proto {

using HandleId = std::uint64_t;
using RequestId = std::uint64_t;
using SegmentId = std::uint64_t;

inline constexpr SegmentId no_segment = 0;

// From the kernel's generator, so a forked child never repeats its parent's numbers.
std::uint64_t random_word();

struct Id128 {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  auto operator<=>(const Id128&) const = default;
};

// A random word for each connection, then a counter.
using StorageId = Id128;
// All random.
using TicketToken = Id128;
// A GPU's UUID.
using DeviceId = Id128;

inline constexpr DeviceId host{};

// As nvidia-smi prints it.
std::string describe_device(DeviceId device);

// Seeded, because clients choose the ids that the broker hashes.
class IdHash {
 public:
  std::size_t operator()(const Id128& id) const noexcept {
    const auto product = static_cast<__uint128_t>(id.high ^ seed_.high) * ((id.low >> run_bits) ^ seed_.low);
    return static_cast<std::size_t>(product >> 64) + static_cast<std::size_t>(product) + id.low;
  }

 private:
  // Runs of consecutive ids get consecutive hashes, so that a large table is walked in order.
  static constexpr int run_bits = 20;

  Id128 seed_{random_word(), random_word()};
};

// None of this ever changes, except that a meta storage can grow.
struct StorageSpec {
  StorageId id;
  StorageKind kind = StorageKind::cpu;
  std::uint64_t bytes = 0;
  SegmentId segment = no_segment;
  std::uint64_t offset = 0;
  DeviceId device = host;
  bool was_received = false;  // By whoever mentions it, who so cannot be the first to.

  bool operator==(const StorageSpec&) const = default;

  [[nodiscard]] bool is_same_storage(StorageSpec other) const {
    if (kind == StorageKind::meta) other.bytes = bytes;
    other.was_received = was_received;
    return *this == other;
  }

  // The memory that it takes.
  [[nodiscard]] std::uint64_t real_bytes() const { return kind == StorageKind::meta ? 0 : bytes; }
};

}  // namespace tensorbus::proto
