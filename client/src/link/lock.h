#pragma once

#include <mutex>

namespace tensorbus::detail {

using Lock = std::unique_lock<std::mutex>;

// Releases a lock for a scope.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

}  // namespace tensorbus::detail
