#pragma once

#include <pthread.h>

#include <csignal>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#include "proto/errors.h"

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

// A thread that leaves all signals to the program's own. Throws Error.
inline std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all{};
  sigset_t before{};
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread thread(std::move(body));
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& failure) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    throw proto::system_failure("start a thread", failure.code().value());
  }
}

}  // namespace tensorbus::detail
