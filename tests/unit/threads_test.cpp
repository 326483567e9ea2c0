#include "base/threads.h"

#include <sched.h>

#include <future>

#include <gtest/gtest.h>

namespace tensorbus::testing {
namespace {

// On one core, and in this scheduling class, a new thread runs only once its creator waits.
TEST(LastingThread, ReturnsOnlyOnceTheThreadHasRun) {
  std::jthread([] {
    cpu_set_t one_core{};
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one_core);
    const sched_param no_priority{};
    ASSERT_EQ(sched_setaffinity(0, sizeof one_core, &one_core), 0);
    ASSERT_EQ(sched_setscheduler(0, SCHED_BATCH, &no_priority), 0);
    for (int round = 0; round < 20; ++round) {
      std::promise<void> may_end;
      const std::future<void> end = may_end.get_future();
      std::thread thread = base::start_lasting_thread("new", [&] { end.wait(); });
      clockid_t its_clock{};
      timespec spent{};
      pthread_getcpuclockid(thread.native_handle(), &its_clock);
      clock_gettime(its_clock, &spent);
      may_end.set_value();
      thread.join();
      EXPECT_GT(spent.tv_nsec, 0);
    }
  });
}

}  // namespace
}  // namespace tensorbus::testing
