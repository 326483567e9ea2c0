#include "client/src/files/checksum.h"

#include <algorithm>
#include <cstring>

#include <fmt/format.h>

#include "client/src/files/value_note.h"
#include "proto/limits.h"

namespace tensorbus::files {

void Fletcher4::add_words(std::span<const std::byte> bytes) {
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
