#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

namespace tensorbus::cuda {

// The captures of graphs that the program has announced. It keeps them apart from the calls that would spoil
// them, which are those that concern a whole context.
class Captures {
 public:
  // It waits for a call that is under way.
  void begin(std::thread::id thread);
  void end(std::thread::id thread);
  // Makes the call once there is no capture. Throws invalid_argument if this thread has begun one.
  void between(const std::function<void()>& call);

 private:
  std::mutex mutex_;
  std::condition_variable have_ended_;
  std::multiset<std::thread::id> threads_;
};

Captures& captures();

}  // namespace tensorbus::cuda
