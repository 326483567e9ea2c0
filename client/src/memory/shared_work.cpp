#include "client/src/memory/shared_work.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/system_limits.h"
#include "base/threads.h"

namespace tensorbus::detail {
namespace {

// A few cores take all the bandwidth that memory has.
constexpr std::size_t most_helpers = 3;
// For fewer, a thread is not worth its start.
constexpr std::size_t least_shared_chunks = 6;

void start_helpers(std::vector<std::thread>& helpers, const std::function<void()>& help) try {
  for (std::size_t wanted = std::min(base::free_cores(), most_helpers); wanted > 0; --wanted)
    helpers.push_back(base::start_thread("tensorbus copy", help));
} catch (const Error&) {
  return;  // The caller does the work itself.
}

}  // namespace

void share_work(std::size_t chunks, const std::function<void(std::size_t)>& work,
                const std::function<void(std::size_t)>& on_progress) {
  // Each thread takes the next chunk, so one that gets no core holds up no more than one.
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> done = 0;
  std::exception_ptr failure;
  std::atomic_flag has_failed;
  const auto keep_failure = [&] {
    next = chunks;
    if (!has_failed.test_and_set()) failure = std::current_exception();
  };
  const auto do_chunk = [&] {
    const std::size_t chunk = next++;
    if (chunk >= chunks) return false;
    work(chunk);
    ++done;
    return true;
  };
  const auto help = [&] {
    try {
      while (do_chunk()) {
      }
    } catch (...) {
      keep_failure();
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(most_helpers);
  try {
    // The receiver and the broker may still be running at the first look.
    for (std::size_t turn = 0; next < chunks; ++turn) {
      if (helpers.empty() && next + least_shared_chunks <= chunks && (turn < 3 || turn % 8 == 0))
        start_helpers(helpers, help);
      if (do_chunk() && on_progress) on_progress(done);
    }
  } catch (...) {
    keep_failure();
  }
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorbus::detail
