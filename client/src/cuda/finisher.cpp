#include "client/src/cuda/finisher.h"

#include <condition_variable>
#include <cstdlib>
#include <vector>

#include "base/threads.h"
#include "client/src/cuda/gpu.h"

namespace tensorbus::cuda {
namespace {

using namespace std::chrono_literals;
using Lock = std::unique_lock<std::mutex>;

// Any other failure means that the context is broken or gone, and then it runs nothing more.
bool may_still_work(Gpu& gpu) try {
  return gpu.is_active() && gpu.try_to_wait_for_all_streams() == api::stream_capture_unsupported;
} catch (const Error& failure) {
  return failure.code() == ErrorCode::out_of_memory;
}

class Finisher {
 public:
  void start() {
    const Lock lock(mutex_);
    if (thread_ != std::thread::id()) return;
    std::thread thread = base::start_lasting_thread("tensorbus cuda", [this] { run(); });
    thread_ = thread.get_id();
    thread.detach();
  }

  void post(Job job, bool waits_for_devices) {
    const Lock lock(mutex_);
    (waits_for_devices ? later_ : now_).push_back(std::move(job));
    ++posted_;
    has_jobs_.notify_one();
  }

  void await(std::chrono::milliseconds patience) {
    Lock lock(mutex_);
    if (std::this_thread::get_id() == thread_) return;
    progressed_.wait_for(lock, patience, [&, target = posted_] { return done_ >= target; });
  }

  // The driver takes itself apart at exit, and must not be called meanwhile. A GPU that hangs must not hang
  // the exit, though.
  void stop() {
    Lock lock(mutex_);
    stopping_ = true;
    progressed_.wait_for(lock, 1s, [this] { return !is_busy_; });
  }

 private:
  void run() {
    const Gpu::Relaxed for_the_owners_destructors;
    for (Lock lock(mutex_);;) {
      has_jobs_.wait(lock, [this] { return done_ < posted_ && !stopping_; });
      const std::uint64_t taken = posted_;
      is_busy_ = true;
      std::vector<Job> now = std::exchange(now_, {});
      std::vector<Job> later = std::exchange(later_, {});
      lock.unlock();
      run_all(now);
      if (!later.empty()) finish_device_work();
      run_all(later);
      lock.lock();
      is_busy_ = false;
      done_ = taken;
      progressed_.notify_all();
    }
  }

  static void run_all(std::vector<Job>& jobs) {
    for (Job& job : jobs) std::exchange(job, nullptr)();
  }

  // A framework may have used the memory on any stream, and through peer access on any GPU.
  static void finish_device_work() {
    for (Gpu& gpu : Gpu::all()) {
      while (may_still_work(gpu)) std::this_thread::sleep_for(10ms);
    }
  }

  std::mutex mutex_;
  std::condition_variable has_jobs_;
  std::condition_variable progressed_;
  std::vector<Job> now_;
  std::vector<Job> later_;
  std::uint64_t posted_ = 0;
  std::uint64_t done_ = 0;
  bool is_busy_ = false;
  bool stopping_ = false;
  std::thread::id thread_;
};

// Never destroyed, because tensors in static objects may outlive anything that is.
Finisher& finisher() {
  static Finisher* const only = [] {
    std::ignore = std::atexit([] {
      if (is_started()) finisher().stop();
    });
    return new Finisher;
  }();
  return *only;
}

}  // namespace

void start_finisher() { finisher().start(); }

void in_background(Job job) { is_started() ? finisher().post(std::move(job), false) : job(); }

void after_device_work(Job job) { is_started() ? finisher().post(std::move(job), true) : job(); }

void await_jobs(std::chrono::milliseconds patience) { finisher().await(patience); }

}  // namespace tensorbus::cuda
