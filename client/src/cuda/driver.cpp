#include "client/src/cuda/driver.h"

#include <dlfcn.h>

#include <atomic>

#include "base/errors.h"
#include "base/fork_hooks.h"

namespace tensorbus::cuda {
namespace {

enum class State : std::uint8_t { untouched, starting, started, forked };

std::atomic<State> state = State::untouched;

void note_fork() {
  if (state != State::untouched) state = State::forked;
}

[[gnu::constructor]] void watch_forks() {
  base::set_fork_hooks(base::ForkStage::cuda, {.in_child = note_fork});
}

Error forked() {
  return base::error(ErrorCode::unavailable,
                     "this process was forked from one that had started CUDA, and so cannot use it. Start it "
                     "with spawn or forkserver.");
}

std::string describe(const api::Calls& calls, api::Result result) {
  const char* name = nullptr;
  const char* text = nullptr;
  calls.error_name(result, &name);
  calls.error_text(result, &text);
  if (name == nullptr || text == nullptr) return fmt::format("CUDA error {}", result);
  return fmt::format("{} ({})", text, name);
}

void* find(void* library, const char* symbol) {
  if (void* found = dlsym(library, symbol)) return found;
  throw base::error(ErrorCode::unavailable, "the CUDA driver is too old: it lacks {}", symbol);
}

api::Calls load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
    throw base::error(ErrorCode::unavailable, "there is no CUDA driver: {}", dlerror());
  }
  api::Calls calls;
#define TENSORBUS_FIND(name, symbol, ...) \
  calls.name = reinterpret_cast<decltype(calls.name)>(find(library, #symbol));
  TENSORBUS_CUDA_CALLS(TENSORBUS_FIND)
#undef TENSORBUS_FIND
  if (void* found = dlsym(library, "cuCtxRecordEvent"))
    calls.record_context = reinterpret_cast<decltype(calls.record_context)>(found);
  const api::Result result = calls.init(0);
  if (result == api::not_initialized) throw forked();
  if (result != api::success) {
    throw base::error(ErrorCode::unavailable, "the CUDA driver does not start: {}", describe(calls, result));
  }
  return calls;
}

}  // namespace

const api::Calls& driver() {
  // This comes first, because the fork may have left the guard of the static below locked.
  if (state == State::forked) throw forked();
  static const api::Calls calls = [] {
    state = State::starting;
    try {
      const api::Calls loaded = load();
      state = State::started;
      return loaded;
    } catch (const Error&) {
      state = State::untouched;
      throw;
    }
  }();
  return calls;
}

bool is_started() { return state == State::started; }

void check(api::Result result, std::string_view action) {
  if (result == api::success) return;
  throw base::error(result == api::out_of_memory ? ErrorCode::out_of_memory : ErrorCode::unavailable,
                    "cannot {}: {}", action, describe(driver(), result));
}

}  // namespace tensorbus::cuda
