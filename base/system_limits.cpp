#include "base/system_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

namespace tensorbus::base {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

// A container sees only its own part of the tree, so some of these files may be missing.
std::uint64_t lowest_limit(const fs::path& mount, fs::path group, const char* file) {
  std::uint64_t lowest = unlimited;
  for (;; group = group.parent_path()) {
    std::uint64_t limit = 0;
    if (std::ifstream(mount / group / file) >> limit) lowest = std::min(lowest, limit);
    if (group.empty()) return lowest;
  }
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
  std::ifstream memberships(root / "proc/self/cgroup");
  std::uint64_t lowest = unlimited;
  std::string hierarchy;
  std::string controllers;
  std::string path;
  while (getline(memberships, hierarchy, ':') && getline(memberships, controllers, ':') &&
         getline(memberships, path)) {
    const fs::path group = fs::path(path).relative_path();
    if (controllers.empty()) {
      lowest = std::min(lowest, lowest_limit(root / "sys/fs/cgroup", group, "memory.max"));
    } else if (controllers == "memory") {
      lowest = std::min(lowest, lowest_limit(root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
  }
  return lowest;
}

}  // namespace tensorbus::base
