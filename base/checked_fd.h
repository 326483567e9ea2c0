#pragma once

#include <fcntl.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "base/fd.h"

namespace tensorbus::base {

// A descriptor that is kept for long in somebody else's program. That may close it, as a daemon does, and
// then get the same number for a file of its own, which must be neither used nor closed.
//
// So the open file carries a tag: its F_SETSIG signal, which nothing ever sends without O_ASYNC. There are
// few signals, so two of these objects that have had the same number are told apart by their generations.
class CheckedFd {
 public:
  CheckedFd() = default;
  explicit CheckedFd(Fd file) : file_(std::move(file)) {
    static std::atomic<unsigned> count = 0;
    constexpr unsigned signals = 64;
    const auto tag = static_cast<int>(1 + count++ % signals);
    if (fcntl(file_.get(), F_SETSIG, tag) == 0) tag_ = tag;
    if (auto* latest = latest_generation()) generation_ = ++*latest;
  }
  CheckedFd(CheckedFd&&) noexcept = default;
  CheckedFd& operator=(CheckedFd&& other) noexcept {
    const Fd old = take();
    file_ = std::move(other.file_);
    tag_ = other.tag_;
    generation_ = other.generation_;
    return *this;
  }
  ~CheckedFd() { take(); }

  // -1 if the number is no longer this file's.
  [[nodiscard]] int get() const {
    const auto* latest = latest_generation();
    if (!file_ || (latest != nullptr && *latest != generation_)) return -1;
    const int tag = fcntl(file_.get(), F_GETSIG);
    return tag == tag_ || (tag < 0 && errno != EBADF) ? file_.get() : -1;
  }

  // Empty if the number is no longer this file's.
  Fd take() {
    if (get() < 0) file_.release();
    return std::move(file_);
  }

 private:
  // Null for a number so high that it is hardly ever used again.
  [[nodiscard]] std::atomic<unsigned>* latest_generation() const {
    static std::array<std::atomic<unsigned>, 1 << 14> by_number{};
    const auto number = static_cast<std::size_t>(file_.get());
    return number < by_number.size() ? &by_number[number] : nullptr;
  }

  Fd file_;
  int tag_ = 0;
  unsigned generation_ = 0;
};

}  // namespace tensorbus::base
