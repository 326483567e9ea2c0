#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

// What the kernel says of a process.
namespace tensorbus::testing {

std::size_t open_descriptors(pid_t pid);
// Returns once each of its threads sleeps, and so has done what it had been told. A baseline needs this,
// because a broker closes descriptors on a second thread, and does not wait for its keeper.
void await_rest(pid_t pid);
// Mappings of segments.
std::size_t mapped_segments(pid_t pid);
// Its mappings of the memfds that have this name, such as "board".
std::vector<std::span<std::uint8_t>> mappings_of(pid_t pid, std::string_view name,
                                                 bool only_writable = false);
// The memory behind the segments that it has open. For a broker, that is all of them.
std::uint64_t segment_memory_bytes(pid_t pid);
// Heap and stacks.
std::uint64_t private_memory_bytes(pid_t pid);

struct CpuUse {
  std::chrono::nanoseconds time{};
  std::uint64_t wake_ups = 0;
};

// Over all its threads.
CpuUse cpu_use(pid_t pid);

// So far, in this process.
std::uint64_t page_faults();

}  // namespace tensorbus::testing
