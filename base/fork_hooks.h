#pragma once

#include <cstdint>
#include <mutex>

// The one ordered list of what must happen around a fork.
namespace tensorbus::base {

// Each stage has a mutex. A fork takes them from first to last, so a thread that has one may take only later
// ones. After the fork they are given back from last to first.
enum class ForkStage : std::uint8_t {
  connections,  // The list of them. Its hook takes the lock of each.
  meta_proxies,
  meta_twins,
  common_pages,
  overlays,
  cuda,  // A child must find CUDA gone before its connections drop their segments.
};

// A forked child never finds it locked.
std::mutex& mutex_of(ForkStage stage);

// Each runs under its stage's mutex, and may be null.
struct ForkHooks {
  void (*before)() = nullptr;
  void (*in_parent)() = nullptr;
  void (*in_child)() = nullptr;
};

// Call it only while the library is being loaded.
void set_fork_hooks(ForkStage stage, ForkHooks hooks);

}  // namespace tensorbus::base
