#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <atomic>

#include "base/errors.h"
#include "base/fd.h"

namespace tensorbus::soak {

inline constexpr std::size_t client_count = 32;
inline constexpr std::size_t most_tasks = 1 << 16;

// What the clients and their tormentor know apart from the bus: a mapped file of 64-bit words. client.py has
// it too.
struct Board {
  using Word = std::atomic<std::int64_t>;

  static Board& at(const std::filesystem::path& path) {
    const base::Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    if (!file || ftruncate(file.get(), sizeof(Board)) != 0) throw base::file_failure("open", path);
    return *static_cast<Board*>(
        mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0));
  }

  Word faults;   // Not 0 once any process has found one.
  Word resting;  // While it is not 0, clients only finish the calls and the tasks that there are.
  std::array<Word, client_count> steps;
  std::array<Word, client_count>
      last_put;  // What the client's own name counts from, once that put has returned.
  std::array<Word, client_count> last_sent;  // The same for its last value in the ledger.
  std::array<Word, client_count> open_calls;
  Word answers;
  Word lost_workers;
  std::array<Word, most_tasks> tasks_done;  // How often.
};

}  // namespace tensorbus::soak
