#include "base/system_limits.h"

#include <sched.h>

#include <limits>
#include <thread>

#include <gtest/gtest.h>

#include "tests/support/process.h"

namespace tensorbus::testing {
namespace {

TEST(CgroupLimit, IsTheLowestAboveThisProcessUnderVersion2) {
  const TempFolder root;
  write_file(root / "proc/self/cgroup", "0::/jobs/42/step:0\n");
  write_file(root / "sys/fs/cgroup/jobs/42/step:0/memory.max", "max\n");
  write_file(root / "sys/fs/cgroup/jobs/42/memory.max", "1000\n");
  write_file(root / "sys/fs/cgroup/jobs/memory.max", "5000\n");
  EXPECT_EQ(base::cgroup_memory_limit(root.path()), 1000);
}

TEST(CgroupLimit, IsFoundInAVersion1ContainerThatSeesOnlyItsOwnGroup) {
  const TempFolder root;
  write_file(root / "proc/self/cgroup", "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/\n");
  write_file(root / "sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n");
  EXPECT_EQ(base::cgroup_memory_limit(root.path()), 2000);
}

TEST(CgroupLimit, OfCoresIsInWholeCoresUnderEitherVersion) {
  const TempFolder root;
  write_file(root / "proc/self/cgroup", "6:cpuset:/\n5:cpu,cpuacct:/job\n0::/job\n");
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write_file(root / "sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(base::cgroup_core_limit(root.path()), std::numeric_limits<std::uint64_t>::max());
  write_file(root / "sys/fs/cgroup/job/cpu.max", "450000 100000\n");
  EXPECT_EQ(base::cgroup_core_limit(root.path()), 4);
  write_file(root / "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "150000\n");
  write_file(root / "sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(base::cgroup_core_limit(root.path()), 1);
}

TEST(FreeCores, AreNoneForAThreadThatMayUseOnlyOne) {
  std::jthread([] {
    cpu_set_t one{};
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(base::free_cores(), 0);
  }).join();
}

TEST(CgroupLimit, IsEndlessWithoutCgroups) {
  EXPECT_EQ(base::cgroup_memory_limit(TempFolder().path()), std::numeric_limits<std::uint64_t>::max());
}

}  // namespace
}  // namespace tensorbus::testing
