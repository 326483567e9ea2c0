#pragma once

#include <cstdint>
#include <filesystem>

namespace tensorbus::base {

// On this process's open files.
std::uint64_t descriptor_limit();
// As far as it may.
void raise_descriptor_limit();

// `ulimit -f`, which counts for a memfd too. With no limit, the largest number.
std::uint64_t file_size_limit();

std::uint64_t physical_memory_bytes();
std::uint64_t page_bytes();

// The lowest memory limit on this process's cgroup and those above it, under cgroup v1 or v2.
// With no limit, the largest number. `root` is where /proc and /sys are.
std::uint64_t cgroup_memory_limit(const std::filesystem::path& root = "/");
// The same for CPU time, in whole cores.
std::uint64_t cgroup_core_limit(const std::filesystem::path& root = "/");

// How many more threads this one could start now, within its affinity and cgroup, and have a core for each.
// It takes every thread that runs on the host to be on those cores.
std::size_t free_cores();

}  // namespace tensorbus::base
