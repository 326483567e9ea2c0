#pragma once

#include <fcntl.h>

#include <atomic>

#include "base/fd.h"

namespace tensorbus::base {

// A descriptor that is kept for long in somebody else's program. That may close it, as a daemon does, and
// then get the same number for a file of its own, which must be neither used nor closed.
//
// So the open file carries a tag: its F_SETSIG signal, which nothing ever sends without O_ASYNC.
class CheckedFd {
 public:
  CheckedFd() = default;
  explicit CheckedFd(Fd file) : file_(std::move(file)) {
    // Files that are opened soon after each other differ, so a new connection is not taken for an old one.
    static std::atomic<unsigned> count = 0;
    constexpr unsigned signals = 64;
    fcntl(file_.get(), F_SETSIG, 1 + count++ % signals);
    tag_ = fcntl(file_.get(), F_GETSIG);
  }
  CheckedFd(CheckedFd&&) noexcept = default;
  CheckedFd& operator=(CheckedFd&& other) noexcept {
    const Fd old = take();
    file_ = std::move(other.file_);
    tag_ = other.tag_;
    return *this;
  }
  ~CheckedFd() { take(); }

  // -1 if the number is no longer this file's.
  [[nodiscard]] int get() const { return file_ && fcntl(file_.get(), F_GETSIG) == tag_ ? file_.get() : -1; }

  // Empty if the number is no longer this file's.
  Fd take() {
    if (get() < 0) file_.release();
    return std::move(file_);
  }

 private:
  Fd file_;
  int tag_ = 0;
};

}  // namespace tensorbus::base
