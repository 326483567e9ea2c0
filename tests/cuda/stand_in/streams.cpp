#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "tests/cuda/stand_in/driver.h"

using namespace stand_in;  // NOLINT(google-build-using-namespace)

struct CUstream_st {
  explicit CUstream_st(Gpu own) : gpu(own) {}

  void queue(std::function<void()> step) {
    const std::lock_guard held(state_lock());
    work.push_back(std::move(step));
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
  std::recursive_mutex working;
  std::deque<std::function<void()>> work;
  std::uint64_t done = 0;
};

struct CUevent_st {
  CUstream stream = nullptr;
  std::uint64_t steps = 0;
};

namespace {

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
  return handle == nullptr || handle == CU_STREAM_LEGACY ? streams().at(current) : *handle;
}

void wait_for(CUstream_st& stream) {
  stream.finish(stream.queued());
  current_gpu();
}

CUevent_st as_recorded(CUevent event) {
  const std::lock_guard held(state_lock());
  return *event;
}

void wait_for(CUevent_st event) {
  if (event.stream != nullptr) event.stream->finish(event.steps);
}

}  // namespace

void stand_in::finish_all_work(Gpu gpu) {
  std::vector<CUevent_st> ends;
  {
    const std::lock_guard held(state_lock());
    for (CUstream_st& stream : streams()) {
      if (stream.gpu == gpu) ends.push_back({&stream, stream.queued()});
    }
  }
  for (const CUevent_st end : ends) wait_for(end);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return locked_call([&] { *stream = &streams().emplace_back(current_gpu()); });
}

// Its work still counts as its context's.
CUresult cuStreamDestroy(CUstream stream) {
  return call([&] { require(stream != nullptr, CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call([&] { wait_for(stream_of(stream)); });
}

CUresult cuStreamQuery(CUstream stream) {
  return locked_call([&] { require(stream_of(stream).work.empty(), CUDA_ERROR_NOT_READY); });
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

CUresult cuEventCreate(CUevent* event, unsigned) {
  return call([&] {
    current_gpu();
    *event = new CUevent_st;
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return locked_call([&] { *event = {&stream_of(stream), stream_of(stream).queued()}; });
}

CUresult cuEventQuery(CUevent event) {
  return locked_call([&] {
    require(event->stream == nullptr || event->stream->done >= event->steps, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call([&] { wait_for(as_recorded(event)); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call([&] { stream_of(stream).queue([recorded = as_recorded(event)] { wait_for(recorded); }); });
}
