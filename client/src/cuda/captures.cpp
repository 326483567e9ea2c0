#include "client/src/cuda/captures.h"

#include "base/errors.h"

namespace tensorbus::cuda {

void Captures::begin(std::thread::id thread) {
  const std::lock_guard held(mutex_);
  threads_.insert(thread);
}

void Captures::end(std::thread::id thread) {
  const std::lock_guard held(mutex_);
  threads_.erase(threads_.find(thread));
  have_ended_.notify_all();
}

void Captures::between(const std::function<void()>& call) {
  std::unique_lock lock(mutex_);
  if (threads_.contains(std::this_thread::get_id()))
    throw base::invalid("a thread cannot wait for all streams while it captures a graph");
  have_ended_.wait(lock, [this] { return threads_.empty(); });
  call();
}

// Never destroyed, because the finisher may outlive anything that is.
Captures& captures() {
  static auto* const only = new Captures;
  return *only;
}

}  // namespace tensorbus::cuda
