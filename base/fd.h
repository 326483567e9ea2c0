#pragma once

#include <unistd.h>

#include <memory>
#include <utility>

namespace tensorbus::base {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number) : number_(number) {}
  Fd(Fd&& other) noexcept : number_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    const Fd old(std::exchange(number_, other.release()));
    return *this;
  }
  ~Fd() {
    if (number_ >= 0) ::close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

using SharedFd = std::shared_ptr<const Fd>;

}  // namespace tensorbus::base
