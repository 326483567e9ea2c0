#include "base/system_limits.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include <fmt/format.h>

namespace tensorbus::base {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

using ReadLimit = std::uint64_t (*)(const fs::path& folder);

std::uint64_t number_in(const fs::path& file) {
  std::int64_t number = 0;
  return std::ifstream(file) >> number && number >= 0 ? static_cast<std::uint64_t>(number) : unlimited;
}

// A container sees only its own part of the tree, so some of these folders may be missing.
std::uint64_t lowest_limit(const fs::path& mount, fs::path group, ReadLimit read) {
  std::uint64_t lowest = unlimited;
  for (;; group = group.parent_path()) {
    lowest = std::min(lowest, read(mount / group));
    if (group.empty()) return lowest;
  }
}

std::uint64_t cgroup_limit(const fs::path& root, const std::string& controller, ReadLimit in_v1,
                           ReadLimit in_v2) {
  std::ifstream memberships(root / "proc/self/cgroup");
  std::uint64_t lowest = unlimited;
  std::string hierarchy;
  std::string controllers;
  std::string path;
  while (getline(memberships, hierarchy, ':') && getline(memberships, controllers, ':') &&
         getline(memberships, path)) {
    const fs::path group = fs::path(path).relative_path();
    if (controllers.empty()) {
      lowest = std::min(lowest, lowest_limit(root / "sys/fs/cgroup", group, in_v2));
    } else if (fmt::format(",{},", controllers).find(fmt::format(",{},", controller)) != std::string::npos) {
      lowest = std::min(lowest, lowest_limit(root / "sys/fs/cgroup" / controller, group, in_v1));
    }
  }
  return lowest;
}

}  // namespace

std::uint64_t descriptor_limit() { return static_cast<std::uint64_t>(sysconf(_SC_OPEN_MAX)); }

void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

std::uint64_t file_size_limit() {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : unlimited;
}

std::uint64_t page_bytes() { return static_cast<std::uint64_t>(getpagesize()); }

std::uint64_t physical_memory_bytes() {
  return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) *
         static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
}

std::uint64_t cgroup_memory_limit(const fs::path& root) {
  return cgroup_limit(
      root, "memory", [](const fs::path& folder) { return number_in(folder / "memory.limit_in_bytes"); },
      [](const fs::path& folder) { return number_in(folder / "memory.max"); });
}

std::uint64_t cgroup_core_limit(const fs::path& root) {
  const auto in_v1 = [](const fs::path& folder) {
    const std::uint64_t quota = number_in(folder / "cpu.cfs_quota_us");
    return quota == unlimited ? quota
                              : quota / std::max<std::uint64_t>(number_in(folder / "cpu.cfs_period_us"), 1);
  };
  const auto in_v2 = [](const fs::path& folder) {
    std::uint64_t quota = 0;
    std::uint64_t period = 0;
    return std::ifstream(folder / "cpu.max") >> quota >> period && period > 0 ? quota / period : unlimited;
  };
  return cgroup_limit(root, "cpu", in_v1, in_v2);
}

std::size_t free_cores() {
  cpu_set_t allowed{};
  std::string load;
  std::uint64_t running = 0;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 ||
      !(std::ifstream("/proc/loadavg") >> load >> load >> load >> running)) {
    return 0;
  }
  running = std::max<std::uint64_t>(running, 1);
  const auto cores = static_cast<std::uint64_t>(CPU_COUNT(&allowed));
  return running >= cores ? 0 : std::max(std::min(cores, cgroup_core_limit()), running) - running;
}

}  // namespace tensorbus::base
