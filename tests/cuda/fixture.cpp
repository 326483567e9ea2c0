#include "tests/cuda/fixture.h"

#include <dlfcn.h>

#include <fmt/format.h>

namespace tensorbus::testing {
namespace {

CUdeviceptr pointer_to(const Tensor& tensor) {
  return reinterpret_cast<CUdeviceptr>(tensor.data<const void>());
}

void on_gpu_of(const Tensor& tensor, const std::function<void()>& calls) {
  on_gpu(tensor.storage().device().index(), calls);
}

CUdeviceptr map_unexportable(std::size_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr start = 0;
  must(cuMemCreate(&handle, bytes, &properties, 0));
  must(cuMemAddressReserve(&start, bytes, 0, 0, 0));
  must(cuMemMap(start, bytes, 0, handle, 0));
  must(cuMemRelease(handle));
  must(cuMemSetAccess(start, bytes, &access, 1));
  return start;
}

}  // namespace

void must(CUresult result) {
  if (result != CUDA_SUCCESS)
    throw std::runtime_error(fmt::format("CUDA error {}", static_cast<int>(result)));
}

void on_gpu(int index, const std::function<void()>& calls) {
  CUcontext context = nullptr;
  must(cuInit(0));
  must(cuDevicePrimaryCtxRetain(&context, index));
  must(cuCtxPushCurrent(context));
  const std::unique_ptr<CUcontext, decltype(&cuCtxPopCurrent)> pop(&context, cuCtxPopCurrent);
  calls();
}

int gpu_count() {
  int count = 0;
  must(cuInit(0));
  must(cuDeviceGetCount(&count));
  return count;
}

std::string uuid_of(int index) {
  CUuuid uuid{};
  must(cuInit(0));
  must(cuDeviceGetUuid(&uuid, index));
  std::string text = "GPU";
  for (int at = 0; at < 16; ++at) {
    const bool starts_group = at == 0 || (at >= 4 && at <= 10 && at % 2 == 0);
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<std::uint8_t>(uuid.bytes[at]));
  }
  return text;
}

std::int64_t free_gpu_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  on_gpu(0, [&] { must(cuMemGetInfo(&free, &total)); });
  return static_cast<std::int64_t>(free);
}

bool gpu_memory_returns_to(std::int64_t free_bytes) {
  // The real driver keeps a little for each stream.
  const std::int64_t slack = count_of("opens") ? 0 : 16 * mib;
  return eventually([&] { return free_gpu_bytes() >= free_bytes - slack; });
}

std::optional<std::uint64_t> count_of(const std::string& calls) {
  auto* const counter =
      reinterpret_cast<std::uint64_t (*)()>(dlsym(RTLD_DEFAULT, ("stand_in_" + calls).c_str()));
  return counter == nullptr ? std::nullopt : std::optional(counter());
}

std::shared_ptr<std::byte> gpu_memory(std::int64_t bytes, Allocator allocator) {
  const auto size = static_cast<std::size_t>(bytes);
  CUdeviceptr start = 0;
  on_gpu(0, [&] {
    if (allocator == Allocator::plain) must(cuMemAlloc(&start, size));
    if (allocator == Allocator::stream_ordered) must(cuMemAllocAsync(&start, size, nullptr));
    if (allocator == Allocator::virtual_memory) start = map_unexportable(size);
  });
  const auto free = [=] {
    if (allocator != Allocator::virtual_memory) return must(cuMemFree(start));
    must(cuMemUnmap(start, size));
    must(cuMemAddressFree(start, size));
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<std::byte*>(start), [free](std::byte* /*start*/) { on_gpu(0, free); }};
}

CUstream side_stream() {
  CUstream stream = nullptr;
  on_gpu(0, [&] { must(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING)); });
  return stream;
}

void queue_fill(const Tensor& tensor, int byte, CUstream stream) {
  on_gpu_of(tensor, [&] {
    must(cuMemsetD8Async(pointer_to(tensor), static_cast<std::uint8_t>(byte), tensor.size_bytes(), stream));
  });
}

void queue_copy(const Tensor& to, const Tensor& from, CUstream stream) {
  on_gpu_of(to, [&] {
    must(from.storage().kind() == StorageKind::cuda
             ? cuMemcpyDtoDAsync(pointer_to(to), pointer_to(from), to.size_bytes(), stream)
             : cuMemcpyHtoDAsync(pointer_to(to), from.data<const void>(), to.size_bytes(), stream));
  });
}

Tensor filled(const Tensor& tensor, int byte) {
  queue_fill(tensor, byte, nullptr);
  on_gpu_of(tensor, [] { must(cuStreamSynchronize(nullptr)); });
  return tensor;
}

std::string bytes_on_gpu(const Tensor& tensor) {
  std::string bytes(tensor.size_bytes(), '\0');
  on_gpu_of(tensor, [&] {
    // On a new stream, so that reading finishes nobody's work.
    CUstream stream = nullptr;
    must(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    must(cuMemcpyDtoHAsync(bytes.data(), pointer_to(tensor), bytes.size(), stream));
    must(cuStreamSynchronize(stream));
    must(cuStreamDestroy(stream));
  });
  return bytes;
}

bool is_all(const Tensor& tensor, int byte) {
  return tensor.numel() > 0 &&
         bytes_on_gpu(tensor) == std::string(tensor.size_bytes(), static_cast<char>(byte));
}

void finish(CUstream stream) {
  on_gpu(0, [&] { must(cuStreamSynchronize(stream)); });
}

void queue_delay(CUstream stream) {
  on_gpu(0, [&] {
    must(cuLaunchHostFunc(
        stream, [](void* /*none*/) { std::this_thread::sleep_for(1ms); }, nullptr));
  });
}

Gate::Gate(CUstream stream) : stream_(stream) {
  on_gpu(0, [&] {
    must(cuLaunchHostFunc(
        stream, [](void* gate) { static_cast<Gate*>(gate)->opened_.wait(); }, this));
  });
}

void Gate::open() {
  if (!opening_) return;
  std::exchange(opening_, std::nullopt)->set_value();
  finish(stream_);
}

Tensor make(Bus& bus, Sort sort, std::int64_t bytes, int byte) {
  if (sort == Sort::owned) return filled(bus.empty({bytes}, DType::uint8, gpu0), byte);
  // Not at the block's start, so that a lost offset shows.
  constexpr std::int64_t offset = 1001;
  const std::shared_ptr<std::byte> block = gpu_memory(offset + bytes);
  return filled(bus.borrow(block.get() + offset, {bytes}, DType::uint8, block), byte);
}

Routes::Routes(Bus bus, bool receives) : bus_(std::move(bus)), channel_(bus_.channel("route")) {
  if (receives) subscription_ = bus_.subscribe("route", {.overflow = Overflow::drop_oldest});
}

std::string Routes::send(Route route, const Value& value, Stream stream) {
  std::string word = std::to_string(++sent_);
  if (route == Route::name) bus_.put("route", value, {.stream = stream});
  if (route == Route::made_name)
    bus_.get_or_create("made", [&] { return value; }, {.tag = word, .stream = stream});
  if (route == Route::channel) channel_.send(value, {.stream = stream});
  if (route == Route::topic) bus_.publish("route", value, {.stream = stream});
  return route == Route::ticket ? bus_.ticket(value, {.stream = stream}) : word;
}

Value Routes::receive(Route route, const std::string& word) {
  if (route == Route::name) return bus_.get("route");
  if (route == Route::made_name) return bus_.get_or_create("made", [] { return Value(); }, {.tag = word});
  if (route == Route::ticket) return bus_.redeem(word);
  return route == Route::channel ? channel_.recv(no_wait) : subscription_->recv(no_wait);
}

CudaTest::CudaTest(BrokerOptions options) : BusTest(std::move(options)) {
  // The folder of this run of the program, whose children must find the same GPUs.
  set_environment("STAND_IN_CUDA_FOLDER", secure_getenv("XDG_RUNTIME_DIR"));
}

DeviceStats CudaTest::gpu_stats() {
  for (const DeviceStats& device : bus.stats().devices) {
    if (device.uuid == uuid_of(0)) return device;
  }
  return {};
}

}  // namespace tensorbus::testing
