// NVIDIA's runtime needs private entry points of the real driver. Preloaded, this takes the place of as much
// of it as torch needs to allocate, copy and wait. It calls only the stand-in driver's public interface.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <bit>
#include <cstdlib>
#include <string>
#include <utility>

namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

// The two interfaces number their errors alike.
cudaError_t report(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// Unlike the real runtime it leaves no context current, so a library that relies on that is caught.
template <typename Call>
cudaError_t in_context(const Call& call) {
  CUcontext context = nullptr;
  CUresult result = cuInit(0);
  if (result == CUDA_SUCCESS) result = cuDevicePrimaryCtxRetain(&context, current_device);
  if (result != CUDA_SUCCESS) return report(result);
  cuCtxPushCurrent(context);
  result = call();
  cuCtxPopCurrent(&context);
  return report(result);
}

template <typename Value>
cudaError_t answer(Value* target, Value value) {
  *target = value;
  return cudaSuccess;
}

CUdeviceptr as_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }
CUdeviceptr* as_pointer_target(void** address) { return reinterpret_cast<CUdeviceptr*>(address); }

unsigned memory_type_of(const void* address) {
  unsigned type = 0;
  cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, as_pointer(address));
  return type;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// ---- Errors and devices ----

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return report(cuDriverGetVersion(version)); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *entry = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
  if (*entry == nullptr) *entry = dlsym(RTLD_DEFAULT, name);
  if (*entry == nullptr) *entry = reinterpret_cast<void*>(unsupported);
  return status == nullptr ? cudaSuccess : answer(status, cudaDriverEntryPointSuccess);
}

cudaError_t cudaGetDeviceCount(int* count) {
  const CUresult started = cuInit(0);
  return report(started == CUDA_SUCCESS ? cuDeviceGetCount(count) : started);
}

cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }

cudaError_t cudaSetDevice(int device) {
  const int before = std::exchange(current_device, device);
  const cudaError_t error = in_context([] { return CUDA_SUCCESS; });
  if (error != cudaSuccess) current_device = before;
  return error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  properties->major = 9;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  cuDeviceGetName(properties->name, sizeof properties->name, device);
  cuDeviceGetUuid(&properties->uuid, device);
  return report(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return report(cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaDeviceSynchronize() { return in_context(cuCtxSynchronize); }

// ---- Memory ----

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  return in_context([&] { return cuMemAlloc(as_pointer_target(start), bytes); });
}

cudaError_t cudaFree(void* start) {
  return in_context([&] { return start == nullptr ? CUDA_SUCCESS : cuMemFree(as_pointer(start)); });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { return answer(pool, cudaMemPool_t{}); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaMallocAsync(void** start, size_t bytes, cudaStream_t stream) {
  return in_context([&] { return cuMemAllocAsync(as_pointer_target(start), bytes, stream); });
}

cudaError_t cudaFreeAsync(void* start, cudaStream_t) { return cudaFree(start); }

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  *start = std::malloc(bytes);
  return in_context([&] { return cuMemHostRegister(*start, bytes, 0); });
}

cudaError_t cudaFreeHost(void* start) {
  const cudaError_t error = in_context([&] { return cuMemHostUnregister(start); });
  std::free(start);
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->type = static_cast<cudaMemoryType>(memory_type_of(address));
  cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, as_pointer(address));
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return in_context([&] {
    if (kind == cudaMemcpyHostToDevice) return cuMemcpyHtoDAsync(as_pointer(to), from, bytes, stream);
    if (kind == cudaMemcpyDeviceToHost) return cuMemcpyDtoHAsync(to, as_pointer(from), bytes, stream);
    return cuMemcpyDtoDAsync(as_pointer(to), as_pointer(from), bytes, stream);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return in_context(
      [&] { return cuMemsetD8Async(as_pointer(to), static_cast<unsigned char>(value), bytes, stream); });
}

// ---- Streams and events ----

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -1);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return in_context([&] { return cuStreamCreate(stream, flags); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return in_context([&] { return cuStreamSynchronize(stream); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return in_context([&] { return cuStreamQuery(stream); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return in_context([&] { return cuEventCreate(event, flags); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context([&] { return cuEventRecord(event, stream); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return report(cuEventDestroy(event)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return report(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return report(cuEventSynchronize(event)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return in_context([&] { return cuStreamWaitEvent(stream, event, flags); });
}

// ---- Graphs, which are empty ----

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return in_context([&] { return cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return in_context([&] { return cuStreamEndCapture(stream, graph); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return in_context([&] {
    return cuStreamGetCaptureInfo(stream, reinterpret_cast<CUstreamCaptureStatus*>(status),
                                  reinterpret_cast<cuuint64_t*>(id), graph, nullptr, nullptr, nullptr);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return in_context(
      [&] { return cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)); });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return answer(count, size_t{1});
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  return answer(runnable, reinterpret_cast<cudaGraphExec_t>(graph));
}

// ---- torch's own sharing, which is the benchmark's peer ----

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* start) {
  return in_context(
      [&] { return cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), as_pointer(start)); });
}

cudaError_t cudaIpcOpenMemHandle(void** start, cudaIpcMemHandle_t handle, unsigned flags) {
  return in_context([&] {
    return cuIpcOpenMemHandle(as_pointer_target(start), std::bit_cast<CUipcMemHandle>(handle), flags);
  });
}

cudaError_t cudaIpcCloseMemHandle(void* start) {
  return in_context([&] { return cuIpcCloseMemHandle(as_pointer(start)); });
}

// No other process can run this one's work, so an event is complete before it leaves.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  *handle = {};
  return cudaEventSynchronize(event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return cudaEventCreateWithFlags(event, 0);
}
