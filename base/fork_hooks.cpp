#include "base/fork_hooks.h"

#include <pthread.h>

#include <array>
#include <cerrno>
#include <ranges>

namespace tensorbus::base {
namespace {

struct Stage {
  std::mutex mutex;
  ForkHooks hooks;
};

constinit std::array<Stage, static_cast<std::size_t>(ForkStage::cuda) + 1> stages{};

void before_fork() {
  for (Stage& stage : stages) {
    stage.mutex.lock();
    if (stage.hooks.before != nullptr) stage.hooks.before();
  }
}

template <void (*ForkHooks::*Hook)()>
void after_fork() {
  const int fork_error = errno;
  for (Stage& stage : stages | std::views::reverse) {
    if (stage.hooks.*Hook != nullptr) (stage.hooks.*Hook)();
    stage.mutex.unlock();
  }
  errno = fork_error;
}

[[gnu::constructor]] void watch_forks() {
  pthread_atfork(before_fork, after_fork<&ForkHooks::in_parent>, after_fork<&ForkHooks::in_child>);
}

}  // namespace

std::mutex& mutex_of(ForkStage stage) { return stages.at(static_cast<std::size_t>(stage)).mutex; }

void set_fork_hooks(ForkStage stage, ForkHooks hooks) {
  stages.at(static_cast<std::size_t>(stage)).hooks = hooks;
}

}  // namespace tensorbus::base
