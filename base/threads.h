#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <system_error>
#include <thread>

#include "base/errors.h"

namespace tensorbus::base {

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
    throw base::system_failure("start a thread", failure.code().value());
  }
}

// For a thread that outlasts the call which starts it. It returns once that runs. A thread that is starting
// takes locks that no fork hook knows, such as those of AddressSanitizer's allocator, and a child that was
// forked just then would wait for them for ever.
inline std::thread start_lasting_thread(const char* name, std::function<void()> body) {
  sem_t is_running{};
  sem_init(&is_running, 0, 0);
  std::thread thread = start_thread(name, [&is_running, work = std::move(body)] {
    sem_post(&is_running);
    work();
  });
  TEMP_FAILURE_RETRY(sem_wait(&is_running));
  return thread;
}

}  // namespace tensorbus::base
