#include "client/src/files/checksum.h"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>

#include "client/src/files/value_note.h"
#include "proto/limits.h"

namespace tensorbus::files {

// Lane i sums the words i, i + 4, i + 8 and so on, which the compiler does for all lanes at once. The sums of
// the whole run are fixed combinations of the lanes', and are then carried over what came before.
std::size_t Fletcher4::add_in_lanes(std::span<const std::byte> bytes) {
  using Sums = std::uint64_t __attribute__((vector_size(16)));
  constexpr std::size_t most_bytes = 4 << 20;
  const std::size_t taken = proto::round_down(std::min(bytes.size(), most_bytes), sizeof(Sums));
  // Lanes 0 and 2 are even, and 1 and 3 odd.
  std::array<Sums, 8> lanes{};
  auto& [a_even, b_even, c_even, d_even, a_odd, b_odd, c_odd, d_odd] = lanes;
  for (std::size_t at = 0; at < taken; at += sizeof(Sums)) {
    constexpr std::size_t ahead = 2048;
    __builtin_prefetch(bytes.data() + std::min(at + ahead, taken));
    Sums four{};
    std::memcpy(&four, &bytes[at], sizeof four);
    d_even += c_even += b_even += a_even += four & UINT32_MAX;
    d_odd += c_odd += b_odd += a_odd += four >> 32;
  }
  const auto weigh = [](Sums even, Sums odd, std::array<std::uint64_t, 4> by) {
    return even[0] * by[0] + odd[0] * by[1] + even[1] * by[2] + odd[1] * by[3];
  };
  const std::uint64_t words = taken / sizeof(Word);
  const std::uint64_t pairs = words * (words + 1) / 2;
  const std::uint64_t triples = pairs * (words + 2) / 3;
  auto& [a, b, c, d] = sums_;
  d += words * c + pairs * b + triples * a + weigh(d_even, d_odd, {64, 64, 64, 64}) -
       weigh(c_even, c_odd, {48, 64, 80, 96}) + weigh(b_even, b_odd, {4, 10, 20, 34}) -
       weigh(a_even, a_odd, {0, 0, 0, 1});
  c += words * b + pairs * a + weigh(c_even, c_odd, {16, 16, 16, 16}) -
       weigh(b_even, b_odd, {6, 10, 14, 18}) + weigh(a_even, a_odd, {0, 0, 1, 3});
  b += words * a + weigh(b_even, b_odd, {4, 4, 4, 4}) - weigh(a_even, a_odd, {0, 1, 2, 3});
  a += weigh(a_even, a_odd, {1, 1, 1, 1});
  return taken;
}

void Fletcher4::add_words(std::span<const std::byte> bytes) {
  while (bytes.size() >= 4 * sizeof(Word)) bytes = bytes.subspan(add_in_lanes(bytes));
  auto [a, b, c, d] = sums_;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    a += word;
    b += a;
    c += b;
    d += c;
  }
  sums_ = {a, b, c, d};
}

void Fletcher4::add(std::span<const std::byte> bytes) {
  for (; partial_bytes_ > 0 && !bytes.empty(); bytes = bytes.subspan(1)) {
    partial_word_.at(partial_bytes_) = bytes.front();
    partial_bytes_ = (partial_bytes_ + 1) % sizeof(Word);
    if (partial_bytes_ == 0) add_words(partial_word_);
  }
  if (bytes.empty()) return;
  const std::size_t whole = proto::round_down(bytes.size(), sizeof(Word));
  add_words(bytes.first(whole));
  partial_word_ = {};
  std::ranges::copy(bytes.subspan(whole), partial_word_.begin());
  partial_bytes_ = bytes.size() - whole;
}

std::string Fletcher4::text() const {
  Fletcher4 padded = *this;
  if (partial_bytes_ > 0) padded.add_words(partial_word_);
  return fmt::format("{:016x}", fmt::join(padded.sums_, ""));
}

std::string checksum_of(const Checkpoint& checkpoint, const TensorSums& sums) {
  const auto note = checkpoint.metadata.find(value_key);
  std::string text = note == checkpoint.metadata.end() ? "" : note->second;
  for (const auto& [key, sum] : sums) {
    const Tensor& tensor = checkpoint.tensors.at(key).tensor();
    text += fmt::format("\n{} {} [{}] {}", key, to_string(tensor.dtype()), fmt::join(tensor.shape(), ","),
                        sum.text());
  }
  Fletcher4 whole;
  whole.add(std::as_bytes(std::span(text)));
  return whole.text();
}

std::string checksum_of(const Checkpoint& checkpoint) {
  TensorSums sums;
  for (const auto& [key, value] : checkpoint.tensors) {
    const Tensor& tensor = value.tensor();
    sums[std::get<std::string>(key.value)].add(
        {static_cast<const std::byte*>(tensor.data<const void>()), tensor.size_bytes()});
  }
  return checksum_of(checkpoint, sums);
}

}  // namespace tensorbus::files
