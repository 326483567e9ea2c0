#pragma once

#include <sys/signalfd.h>

#include <csignal>
#include <initializer_list>

#include "base/errors.h"
#include "base/fd.h"

namespace tensorbus::store {

// Blocks these signals for good, and makes them readable. Blocked, they also wait across an exec.
// Make it before any other thread.
class Signals {
 public:
  Signals(std::initializer_list<int> numbers) {
    sigset_t set{};
    sigemptyset(&set);
    for (const int number : numbers) sigaddset(&set, number);
    pthread_sigmask(SIG_BLOCK, &set, nullptr);
    file_ = base::Fd(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
    if (!file_) throw base::system_failure("watch signals");
  }

  [[nodiscard]] int descriptor() const { return file_.get(); }

  // 0 if none has come.
  [[nodiscard]] int take() const {
    signalfd_siginfo signal{};
    return read(file_.get(), &signal, sizeof signal) > 0 ? static_cast<int>(signal.ssi_signo) : 0;
  }

 private:
  base::Fd file_;
};

}  // namespace tensorbus::store
