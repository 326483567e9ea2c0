#pragma once

#include <algorithm>
#include <cstdint>

namespace tensorbus::core {

// Of the host's memory, or of one GPU's.
struct Quota {
  std::uint64_t limit = 0;
  std::uint64_t used = 0;
  std::uint64_t charges = 0;  // Those that refer to this, even if they are empty.

  // What the last broker has left behind counts even if it does not fit.
  [[nodiscard]] std::uint64_t room() const { return limit - std::min(limit, used); }
};

// A part of the quota, given back when this is destroyed.
class QuotaCharge {
 public:
  explicit QuotaCharge(Quota& quota) : quota_(quota) { ++quota_.charges; }
  QuotaCharge(const QuotaCharge&) = delete;
  QuotaCharge& operator=(const QuotaCharge&) = delete;
  ~QuotaCharge() {
    resize(0);
    --quota_.charges;
  }

  [[nodiscard]] bool try_grow(std::uint64_t bytes) {
    if (bytes > quota_.room()) return false;
    resize(bytes_ + bytes);
    return true;
  }

  void resize(std::uint64_t bytes) {
    quota_.used += bytes - bytes_;
    bytes_ = bytes;
  }

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] const Quota& quota() const { return quota_; }

 private:
  Quota& quota_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorbus::core
