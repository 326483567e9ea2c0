#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "tests/cuda/stand_in/driver.h"

using namespace stand_in;  // NOLINT(google-build-using-namespace)

struct CUstream_st {
  explicit CUstream_st(Gpu own, bool blocks = true) : gpu(own), is_blocking(blocks) {}

  void queue(std::function<void()> step) {
    const std::lock_guard held(state_lock());
    if (!is_captured(this)) work.push_back(std::move(step));
  }

  [[nodiscard]] std::uint64_t queued() const {
    const std::lock_guard held(state_lock());
    return done + work.size();
  }

  // The waiter does the work. A step that is refused by now is an illegal access.
  void finish(std::uint64_t steps) {
    const std::lock_guard only_worker(working);
    for (std::unique_lock lock(state_lock()); done < steps; ++done) {
      const std::function<void()> step = work.front();
      lock.unlock();
      if (call(step) != CUDA_SUCCESS) ruin_context(gpu);
      lock.lock();
      work.pop_front();
    }
  }

  const Gpu gpu;
  const bool is_blocking;
  std::recursive_mutex working;
  std::deque<std::function<void()>> work;
  std::uint64_t done = 0;
};

struct CUevent_st {
  struct Mark {
    CUstream stream;
    std::uint64_t steps;
  };

  [[nodiscard]] bool is_done() const {
    const std::lock_guard held(state_lock());
    return std::ranges::all_of(marks, [](Mark mark) { return mark.stream->done >= mark.steps; });
  }

  void finish() const {
    for (const Mark mark : marks) mark.stream->finish(mark.steps);
  }

  std::vector<Mark> marks{};
  bool sleeps = false;
  CUstream captured_from = nullptr;
};

namespace {

std::atomic<std::uint64_t> spins = 0;

// Each GPU's default stream, and then all that have been made.
std::deque<CUstream_st>& streams() {
  static auto* const all = [] {
    auto* defaults = new std::deque<CUstream_st>;
    for (Gpu gpu = 0; gpu < gpu_count; ++gpu) defaults->emplace_back(gpu);
    return defaults;
  }();
  return *all;
}

CUstream_st& stream_of(CUstream handle) {
  const Gpu current = current_gpu();
  const std::lock_guard held(state_lock());
  is_captured(handle);  // It refuses the legacy stream while a blocking one is captured.
  return handle == nullptr || handle == CU_STREAM_LEGACY ? streams().at(current) : *handle;
}

CUevent_st end_of(CUstream handle) {
  CUstream_st& stream = stream_of(handle);
  return {{{&stream, stream.queued()}}};
}

CUevent_st end_of_all(Gpu gpu) {
  const std::lock_guard held(state_lock());
  CUevent_st end;
  for (CUstream_st& stream : streams()) {
    if (stream.gpu == gpu) end.marks.push_back({&stream, stream.queued()});
  }
  return end;
}

CUevent_st as_recorded(CUevent event) {
  const std::lock_guard held(state_lock());
  return *event;
}

CUevent_st as_seen_by_the_host(CUevent event) {
  const CUevent_st recorded = as_recorded(event);
  recorded.captured_from != nullptr ? note_wait_for_stream(recorded.captured_from) : note_unsafe_call();
  return recorded;
}

void wait_for(const CUevent_st& end) {
  if (!end.sleeps && !end.is_done()) ++spins;
  end.finish();
}

}  // namespace

// For tests: how many of this process's waits the real driver would have spun in.
extern "C" std::uint64_t stand_in_spins() { return spins; }

void stand_in::finish_all_work(Gpu gpu) { end_of_all(gpu).finish(); }
StreamFacts stand_in::facts_of(CUstream stream) { return {stream->gpu, stream->is_blocking}; }

CUresult cuCtxSynchronize() {
  return call([] {
    note_wait_for_context();
    wait_for(end_of_all(current_gpu()));
    current_gpu();
  });
}

// It takes the context to be the current one.
CUresult cuCtxRecordEvent(CUcontext, CUevent event) {
  return locked_call([&] {
    require(secure_getenv("STAND_IN_CUDA_BEFORE_12_5") == nullptr, CUDA_ERROR_NOT_SUPPORTED);
    note_wait_for_context();
    event->marks = end_of_all(current_gpu()).marks;
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return locked_call(
      [&] { *stream = &streams().emplace_back(current_gpu(), flags != CU_STREAM_NON_BLOCKING); });
}

// Its work still counts as its context's.
CUresult cuStreamDestroy(CUstream stream) {
  return call([&] { require(stream != nullptr, CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call([&] {
    note_wait_for_stream(stream);
    wait_for(end_of(stream));
    current_gpu();
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return call([&] {
    note_wait_for_stream(stream);
    require(end_of(stream).is_done(), CUDA_ERROR_NOT_READY);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return call([&] { stream_of(stream).queue([=] { function(argument); }); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream handle) {
  return call([&] {
    CUstream_st& stream = stream_of(handle);
    resolve(stream.gpu, to, bytes, false);
    stream.queue([=, gpu = stream.gpu] { std::memset(resolve(gpu, to, bytes, true), value, bytes); });
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
  return call([&] {
    CUstream_st& stream = stream_of(handle);
    for (const CUdeviceptr side : {to, from}) resolve(stream.gpu, side, bytes, false);
    stream.queue([=, gpu = stream.gpu] {
      std::memmove(resolve(gpu, to, bytes, true), resolve(gpu, from, bytes, false), bytes);
    });
  });
}

// Pageable memory is read at once, and page-locked memory only when the copy runs.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream handle) {
  return call([&] {
    CUstream_st& stream = stream_of(handle);
    require(!is_on_device(from));
    resolve(stream.gpu, to, bytes, false);
    const auto staged = is_pinned(from, bytes)
                            ? nullptr
                            : std::make_shared<std::string>(static_cast<const char*>(from), bytes);
    stream.queue([=, gpu = stream.gpu] {
      require(staged || is_pinned(from, bytes));
      std::memcpy(resolve(gpu, to, bytes, true), staged ? staged->data() : from, bytes);
    });
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream handle) {
  return call([&] {
    CUstream_st& stream = stream_of(handle);
    require(!is_on_device(to));
    is_pinned(to, bytes);
    resolve(stream.gpu, from, bytes, false);
    stream.queue([=, gpu = stream.gpu] { std::memcpy(to, resolve(gpu, from, bytes, false), bytes); });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return call([&] {
    current_gpu();
    *event = new CUevent_st{.sleeps = (flags & CU_EVENT_BLOCKING_SYNC) != 0};
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return locked_call([&] {
    *event = {end_of(stream).marks, event->sleeps, is_captured(stream) ? stream : nullptr};
  });
}

CUresult cuEventQuery(CUevent event) {
  return call([&] { require(as_seen_by_the_host(event).is_done(), CUDA_ERROR_NOT_READY); });
}

CUresult cuEventSynchronize(CUevent event) {
  return call([&] {
    wait_for(as_seen_by_the_host(event));
    if (has_context()) current_gpu();
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call([&] { stream_of(stream).queue([recorded = as_recorded(event)] { recorded.finish(); }); });
}
