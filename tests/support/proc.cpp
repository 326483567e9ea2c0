#include "tests/support/proc.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>
#include <sstream>
#include <thread>

#include "tests/support/process.h"

namespace tensorbus::testing {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view segment_name = "/memfd:tensorbus";

fs::path proc(pid_t pid) { return fs::path("/proc") / std::to_string(pid); }

}  // namespace

std::size_t open_descriptors(pid_t pid) {
  return static_cast<std::size_t>(std::distance(fs::directory_iterator(proc(pid) / "fd"), {}));
}

void await_rest(pid_t pid) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (const fs::directory_entry& thread : fs::directory_iterator(proc(pid) / "task")) {
    while (read_file(thread.path() / "stat").find(") S ") == std::string::npos) {
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error("a process does not come to rest");
      std::this_thread::yield();
    }
  }
}

std::size_t mapped_segments(pid_t pid) { return mappings_of(pid, "tensorbus").size(); }

std::vector<std::span<std::uint8_t>> mappings_of(pid_t pid, std::string_view name, bool only_writable) {
  std::istringstream maps(read_file(proc(pid) / "maps"));
  std::vector<std::span<std::uint8_t>> found;
  for (std::string line; getline(maps, line);) {
    void* begin = nullptr;
    void* end = nullptr;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> begin >> dash >> end >> access;
    if (line.find("/memfd:" + std::string(name)) != std::string::npos && (!only_writable || access == "rw-s"))
      found.emplace_back(static_cast<std::uint8_t*>(begin), static_cast<std::uint8_t*>(end));
  }
  return found;
}

std::uint64_t segment_memory_bytes(pid_t pid) {
  std::uint64_t bytes = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(proc(pid) / "fd")) {
    std::error_code closed_meanwhile;
    struct stat status {};
    if (read_symlink(entry, closed_meanwhile).native().starts_with(segment_name) &&
        stat(entry.path().c_str(), &status) == 0) {
      bytes += static_cast<std::uint64_t>(status.st_blocks) * S_BLKSIZE;
    }
  }
  return bytes;
}

std::uint64_t private_memory_bytes(pid_t pid) {
  constexpr std::string_view field = "RssAnon:";
  const std::string status = read_file(proc(pid) / "status");
  return std::stoull(status.substr(status.find(field) + field.size())) << 10;
}

CpuUse cpu_use(pid_t pid) {
  CpuUse use;
  for (const fs::directory_entry& thread : fs::directory_iterator(proc(pid) / "task")) {
    std::int64_t running = 0;
    std::int64_t waiting = 0;
    std::uint64_t turns = 0;
    std::istringstream(read_file(thread.path() / "schedstat")) >> running >> waiting >> turns;
    use.time += std::chrono::nanoseconds(running);
    use.wake_ups += turns;
  }
  return use;
}

std::uint64_t page_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::uint64_t>(usage.ru_minflt + usage.ru_majflt);
}

}  // namespace tensorbus::testing
