#include "base/system_limits.h"

#include <limits>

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

TEST(CgroupLimit, IsEndlessWithoutCgroups) {
  EXPECT_EQ(base::cgroup_memory_limit(TempFolder().path()), std::numeric_limits<std::uint64_t>::max());
}

}  // namespace
}  // namespace tensorbus::testing
