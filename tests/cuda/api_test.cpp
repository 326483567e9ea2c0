// The library declares the driver's interface itself. This holds that against NVIDIA's header.
#include "client/src/cuda/api.h"

#include <cuda.h>

#include <type_traits>

namespace tensorbus::cuda::api {
namespace {

// NOLINTBEGIN(bugprone-sizeof-expression,misc-redundant-expression): the types may be pointers, and equal.
template <typename Type>
constexpr std::size_t size_behind() {
  using Target = std::remove_pointer_t<Type>;
  if constexpr (requires { sizeof(Target); }) return sizeof(Target);
  return 0;
}

template <typename Ours, typename Theirs>
constexpr bool passes_alike =
    sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
    std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> && size_behind<Ours>() == size_behind<Theirs>();
// NOLINTEND(bugprone-sizeof-expression,misc-redundant-expression)

template <typename... Ours, typename... Theirs>
constexpr bool is_called_alike(Result (* /*ours*/)(Ours...), CUresult (* /*theirs*/)(Theirs...)) {
  return (passes_alike<Ours, Theirs> && ...);
}

#define CHECK_CALL(name, symbol, ...) \
  static_assert(is_called_alike(Calls().name, decltype (&(symbol))()), #symbol);
TENSORBUS_CUDA_CALLS(CHECK_CALL)
CHECK_CALL(record_context, cuCtxRecordEvent, )

static_assert(sizeof(Result) == sizeof(CUresult));
static_assert(success == CUDA_SUCCESS && out_of_memory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(not_initialized == CUDA_ERROR_NOT_INITIALIZED);
static_assert(stream_capture_unsupported == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
static_assert(stream_capture_implicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
static_assert(not_supported == CUDA_ERROR_NOT_SUPPORTED);
static_assert(supports_rdma == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
static_assert(event_blocking_sync == CU_EVENT_BLOCKING_SYNC &&
              event_disable_timing == CU_EVENT_DISABLE_TIMING);
static_assert(CU_STREAM_CAPTURE_STATUS_NONE == 0);
static_assert(supports_virtual_memory == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
static_assert(supports_descriptors == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
static_assert(pointer_buffer_id == CU_POINTER_ATTRIBUTE_BUFFER_ID);
static_assert(pointer_device_ordinal == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(pointer_is_ipc_capable == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
static_assert(allocation_pinned == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(handle_descriptor == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
static_assert(location_device == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(granularity_minimum == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
static_assert(access_read == CU_MEM_ACCESS_FLAGS_PROT_READ &&
              access_read_write == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(capture_mode_relaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(stream_non_blocking == CU_STREAM_NON_BLOCKING);
static_assert(ipc_lazy_peer_access == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
static_assert(register_portable == CU_MEMHOSTREGISTER_PORTABLE);

static_assert(offsetof(Location, id) == offsetof(CUmemLocation, id));
static_assert(offsetof(Access, flags) == offsetof(CUmemAccessDesc, flags));
static_assert(offsetof(AllocationProperties, handle_types) ==
              offsetof(CUmemAllocationProp, requestedHandleTypes));
static_assert(offsetof(AllocationProperties, location) == offsetof(CUmemAllocationProp, location));
static_assert(offsetof(AllocationProperties, is_rdma_capable) ==
              offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable));

}  // namespace
}  // namespace tensorbus::cuda::api
