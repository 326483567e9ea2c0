#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

struct CUctx_st;
struct CUevent_st;
struct CUstream_st;

// The part of the CUDA driver's ABI that tensorbus uses, so that building needs no toolkit.
// tests/cuda/api_test.cpp holds all of it against cuda.h.
namespace tensorbus::cuda::api {

using Result = int;
using Device = int;
using Pointer = std::uint64_t;
using Allocation = std::uint64_t;
using Context = CUctx_st*;
using Event = CUevent_st*;
using Stream = CUstream_st*;
using Uuid = std::array<std::uint8_t, 16>;
using IpcHandle = std::array<char, 64>;

inline constexpr Result success = 0;
inline constexpr Result out_of_memory = 2;
inline constexpr Result not_initialized = 3;
inline constexpr Result not_supported = 801;
inline constexpr Result stream_capture_unsupported = 900;
inline constexpr Result stream_capture_implicit = 906;

inline constexpr int supports_virtual_memory = 102;
inline constexpr int supports_descriptors = 103;
inline constexpr int supports_rdma = 110;
inline constexpr int pointer_buffer_id = 7;
inline constexpr int pointer_device_ordinal = 9;
inline constexpr int pointer_is_ipc_capable = 10;

inline constexpr int allocation_pinned = 1;
inline constexpr int handle_descriptor = 1;
inline constexpr int location_device = 1;
inline constexpr int granularity_minimum = 0;
inline constexpr int access_read = 1;
inline constexpr int access_read_write = 3;
inline constexpr int capture_mode_relaxed = 2;
inline constexpr unsigned stream_non_blocking = 1;
inline constexpr unsigned event_blocking_sync = 1;
inline constexpr unsigned event_disable_timing = 2;
inline constexpr unsigned ipc_lazy_peer_access = 1;
inline constexpr unsigned register_portable = 1;

struct Location {
  int type = location_device;
  int id = 0;
};

struct AllocationProperties {
  int type = allocation_pinned;
  int handle_types = handle_descriptor;
  Location location;
  void* windows_metadata = nullptr;
  std::uint8_t compression = 0;
  std::uint8_t is_rdma_capable = 0;
  std::array<std::uint8_t, 6> other_flags{};
};

struct Access {
  Location location;
  int flags = 0;
};

// X(our name, the driver's symbol, parameters). A symbol has its version in its name, because the plain name
// of a revised call is its oldest form.
#define TENSORBUS_CUDA_CALLS(X)                                                                           \
  X(init, cuInit, unsigned)                                                                               \
  X(error_name, cuGetErrorName, Result, const char**)                                                     \
  X(error_text, cuGetErrorString, Result, const char**)                                                   \
  X(device_count, cuDeviceGetCount, int*)                                                                 \
  X(device_at, cuDeviceGet, Device*, int)                                                                 \
  X(device_uuid, cuDeviceGetUuid_v2, Uuid*, Device)                                                       \
  X(device_bytes, cuDeviceTotalMem_v2, std::size_t*, Device)                                              \
  X(device_attribute, cuDeviceGetAttribute, int*, int, Device)                                            \
  X(can_access_peer, cuDeviceCanAccessPeer, int*, Device, Device)                                         \
  X(retain_context, cuDevicePrimaryCtxRetain, Context*, Device)                                           \
  X(context_state, cuDevicePrimaryCtxGetState, Device, unsigned*, int*)                                   \
  X(push_context, cuCtxPushCurrent_v2, Context)                                                           \
  X(pop_context, cuCtxPopCurrent_v2, Context*)                                                            \
  X(synchronize_context, cuCtxSynchronize, void)                                                          \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                       \
  X(create_stream, cuStreamCreate, Stream*, unsigned)                                                     \
  X(query_stream, cuStreamQuery, Stream)                                                                  \
  X(is_capturing, cuStreamIsCapturing, Stream, int*)                                                      \
  X(create_event, cuEventCreate, Event*, unsigned)                                                        \
  X(destroy_event, cuEventDestroy_v2, Event)                                                              \
  X(record_stream, cuEventRecord, Event, Stream)                                                          \
  X(synchronize_event, cuEventSynchronize, Event)                                                         \
  X(copy_on_device, cuMemcpyDtoDAsync_v2, Pointer, Pointer, std::size_t, Stream)                          \
  X(copy_to_device, cuMemcpyHtoDAsync_v2, Pointer, const void*, std::size_t, Stream)                      \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, void*, Pointer, std::size_t, Stream)                              \
  X(fill, cuMemsetD8Async, Pointer, unsigned char, std::size_t, Stream)                                   \
  X(granularity, cuMemGetAllocationGranularity, std::size_t*, const AllocationProperties*, int)           \
  X(create_allocation, cuMemCreate, Allocation*, std::size_t, const AllocationProperties*, std::uint64_t) \
  X(release_allocation, cuMemRelease, Allocation)                                                         \
  X(export_allocation, cuMemExportToShareableHandle, void*, Allocation, int, std::uint64_t)               \
  X(import_allocation, cuMemImportFromShareableHandle, Allocation*, void*, int)                           \
  X(reserve_addresses, cuMemAddressReserve, Pointer*, std::size_t, std::size_t, Pointer, std::uint64_t)   \
  X(free_addresses, cuMemAddressFree, Pointer, std::size_t)                                               \
  X(map, cuMemMap, Pointer, std::size_t, std::size_t, Allocation, std::uint64_t)                          \
  X(unmap, cuMemUnmap, Pointer, std::size_t)                                                              \
  X(set_access, cuMemSetAccess, Pointer, std::size_t, const Access*, std::size_t)                         \
  X(pointer_attribute, cuPointerGetAttribute, void*, int, Pointer)                                        \
  X(block_around, cuMemGetAddressRange_v2, Pointer*, std::size_t*, Pointer)                               \
  X(export_block, cuIpcGetMemHandle, IpcHandle*, Pointer)                                                 \
  X(open_block, cuIpcOpenMemHandle_v2, Pointer*, IpcHandle, unsigned)                                     \
  X(close_block, cuIpcCloseMemHandle, Pointer)                                                            \
  X(pin, cuMemHostRegister_v2, void*, std::size_t, unsigned)                                              \
  X(unpin, cuMemHostUnregister, void*)

struct Calls {
#define TENSORBUS_DECLARE(name, symbol, ...) \
  Result (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  TENSORBUS_CUDA_CALLS(TENSORBUS_DECLARE)
#undef TENSORBUS_DECLARE
  // cuCtxRecordEvent, which came with CUDA 12.5.
  Result (*record_context)(Context, Event) = [](Context, Event) { return not_supported; };
};

inline Pointer to_pointer(const void* address) { return reinterpret_cast<Pointer>(address); }
// NOLINTNEXTLINE(performance-no-int-to-ptr)
inline std::byte* to_address(Pointer pointer) { return reinterpret_cast<std::byte*>(pointer); }

}  // namespace tensorbus::cuda::api
