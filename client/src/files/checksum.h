#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "client/src/files/safetensors.h"

// Tells whether another program has changed a file's tensors and kept its note. It does not resist forgery.
// docs/reference/files.md gives the format.
namespace tensorbus::files {

inline constexpr const char* checksum_key = "tensorbus.checksum";

// ZFS's checksum, which keeps up with a fast disk where a portable CRC does not.
class Fletcher4 {
 public:
  // The bytes may come in pieces of any size.
  void add(std::span<const std::byte> bytes);
  // Always 64 hexadecimal digits.
  [[nodiscard]] std::string text() const;

 private:
  using Word = std::uint32_t;

  void add_words(std::span<const std::byte> bytes);
  // For whole groups of four words, and no more than fit its formulas. Returns how many bytes it has taken.
  std::size_t add_in_lanes(std::span<const std::byte> bytes);

  std::array<std::uint64_t, 4> sums_{};
  std::array<std::byte, sizeof(Word)> partial_word_{};
  std::size_t partial_bytes_ = 0;
};

// Of each tensor's row-major bytes, by its key.
using TensorSums = std::map<std::string, Fletcher4>;

// Covers the note of the value, and each tensor's key, dtype, shape and bytes, in whatever order a file has
// them.
std::string checksum_of(const Checkpoint& checkpoint, const TensorSums& sums);
// The same for a checkpoint that has been read from a file.
std::string checksum_of(const Checkpoint& checkpoint);

}  // namespace tensorbus::files
