#include "client/src/cuda/gpu.h"

#include <algorithm>

#include <boost/endian/conversion.hpp>

#include "base/errors.h"
#include "client/src/cuda/captures.h"
#include "client/src/cuda/finisher.h"

namespace tensorbus::cuda {
namespace {

using api::to_pointer;

std::deque<Gpu>& all_in_order_to_use(std::string_view wanted) try {
  return Gpu::all();
} catch (const Error& reason) {
  throw base::error(ErrorCode::unavailable, "cannot use {}: {}", wanted, reason.what());
}

Error not_among(const std::deque<Gpu>& gpus, std::string_view wanted) {
  std::string seen;
  for (const Gpu& gpu : gpus) {
    seen += fmt::format("{}cuda:{} ({})", seen.empty() ? "" : ", ", gpu.index(),
                        proto::describe_device(gpu.uuid()));
  }
  return base::error(ErrorCode::unavailable,
                     "cannot use {}: this process sees only {}. Check CUDA_VISIBLE_DEVICES.", wanted, seen);
}

// A wait for a stream or a context spins, unless the program has chosen otherwise. One for this event sleeps.
struct SleepingEvent {
  SleepingEvent() {
    check(driver().create_event(&handle, api::event_blocking_sync | api::event_disable_timing),
          "make a CUDA event");
  }
  SleepingEvent(const SleepingEvent&) = delete;
  SleepingEvent& operator=(const SleepingEvent&) = delete;
  ~SleepingEvent() { driver().destroy_event(handle); }

  api::Event handle = nullptr;
};

void sleep_until_done(api::Stream stream, std::string_view action) {
  if (driver().query_stream(stream) == api::success) return;
  const SleepingEvent done;
  check(driver().record_stream(done.handle, stream), action);
  check(driver().synchronize_event(done.handle), action);
}

}  // namespace

Gpu::Current::Current(Gpu& gpu) {
  const api::Calls& calls = driver();
  gpu.activate();
  check(calls.push_context(gpu.context_), "use a CUDA context");
}

Gpu::Current::~Current() {
  api::Context popped = nullptr;
  driver().pop_context(&popped);
}

std::deque<Gpu>& Gpu::all() {
  const api::Calls& calls = driver();
  static auto* const gpus = [&] {
    int count = 0;
    check(calls.device_count(&count), "count the GPUs");
    auto found = std::make_unique<std::deque<Gpu>>();
    for (int index = 0; index < count; ++index) found->emplace_back(index);
    return found.release();
  }();
  return *gpus;
}

Gpu& Gpu::at(int index) {
  const std::string name = fmt::format("cuda:{}", index);
  std::deque<Gpu>& gpus = all_in_order_to_use(name);
  if (index < 0 || index >= std::ssize(gpus)) throw not_among(gpus, name);
  return gpus[static_cast<std::size_t>(index)];
}

Gpu& Gpu::with(proto::DeviceId uuid) {
  std::deque<Gpu>& gpus = is_started() ? all() : all_in_order_to_use(proto::describe_device(uuid));
  const auto found = std::ranges::find(gpus, uuid, &Gpu::uuid);
  if (found == gpus.end()) throw not_among(gpus, proto::describe_device(uuid));
  return *found;
}

Gpu::Gpu(int index) : index_(index) {
  api::Uuid bytes{};
  check(driver().device_at(&device_, index), "find a GPU");
  check(driver().device_uuid(&bytes, device_), "identify a GPU");
  check(driver().device_bytes(&total_bytes_, device_), "measure a GPU");
  uuid_ = {boost::endian::load_big_u64(bytes.data()), boost::endian::load_big_u64(bytes.data() + 8)};
}

bool Gpu::is_active() const {
  unsigned flags = 0;
  int active = 0;
  return driver().context_state(device_, &flags, &active) == api::success && active != 0;
}

void Gpu::activate() {
  const std::lock_guard held(activation_);
  if (stream_ != nullptr) return;
  start_finisher();
  if (context_ == nullptr)
    check(driver().retain_context(&context_, device_), fmt::format("start cuda:{}", index_));
  api::Result created = api::not_initialized;
  try_calls(
      [&](const api::Calls& calls) { created = calls.create_stream(&stream_, api::stream_non_blocking); });
  check(created, "make a CUDA stream");
}

void Gpu::wait_for(Stream stream) {
  if (!stream.handle()) return;
  const Current current(*this);
  int is_captured = 0;
  if (driver().is_capturing(*stream.handle(), &is_captured) == api::stream_capture_implicit ||
      is_captured != 0) {
    throw base::invalid(
        "cannot wait for a CUDA stream while a graph is captured from it, since its work has not run. Send "
        "the "
        "tensor after the capture.");
  }
  sleep_until_done(*stream.handle(), "wait for the sender's CUDA stream");
}

void Gpu::wait_for_all_streams() { check(try_to_wait_for_all_streams(), "wait for the GPU"); }

api::Result Gpu::try_to_wait_for_all_streams() {
  const Current current(*this);
  const SleepingEvent done;
  api::Result result = api::success;
  const auto mark = [&] {
    // The legacy stream reveals a capture on a blocking stream, whether that was announced or not.
    int unused = 0;
    result = driver().is_capturing(nullptr, &unused);
    if (result == api::success) result = driver().record_context(context_, done.handle);
    if (result == api::not_supported) result = driver().synchronize_context();
  };
  captures().between(mark);
  while (result == api::stream_capture_implicit) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    captures().between(mark);
  }
  return result == api::success ? driver().synchronize_event(done.handle) : result;
}

void Gpu::queue_copy(std::byte* to, std::span<const std::byte> on_device) {
  const Current current(*this);
  check(driver().copy_on_device(to_pointer(to), to_pointer(on_device.data()), on_device.size(), stream_),
        "copy on the GPU");
}

void Gpu::queue_upload(std::byte* to, std::span<const std::byte> on_host) {
  const Current current(*this);
  check(driver().copy_to_device(to_pointer(to), on_host.data(), on_host.size(), stream_), "copy to the GPU");
}

void Gpu::queue_download(std::byte* to, std::span<const std::byte> on_device) {
  const Current current(*this);
  check(driver().copy_to_host(to, to_pointer(on_device.data()), on_device.size(), stream_),
        "copy from the GPU");
}

void Gpu::queue_zeros(std::span<std::byte> on_device) {
  const Current current(*this);
  check(driver().fill(to_pointer(on_device.data()), 0, on_device.size(), stream_), "clear GPU memory");
}

void Gpu::finish_queued() {
  const Current current(*this);
  sleep_until_done(stream_, "finish a copy on the GPU");
}

}  // namespace tensorbus::cuda
