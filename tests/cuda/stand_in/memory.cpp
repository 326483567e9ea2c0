#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <map>
#include <span>

#include "tests/cuda/stand_in/backing.h"

namespace stand_in {
namespace {

using tensorbus::base::Fd;

constexpr std::size_t granularity = 2 << 20;

enum class Origin : std::uint8_t { allocated, opened, pooled, mapped };

struct Region {
  std::size_t bytes;
  Origin origin;
  std::shared_ptr<Backing> backing;
  std::uint64_t serial;
  std::array<CUmemAccess_flags, gpu_count> access{};
  int opens = 1;
};

struct Span {
  std::size_t bytes;
};

struct Allocation {
  std::shared_ptr<Backing> backing;
  Fd descriptor;  // If it can be exported.
};

struct Memory {
  std::map<CUdeviceptr, Span> reserved;
  std::map<CUdeviceptr, Region> regions;
  std::map<CUdeviceptr, Span> pinned;
  std::map<CUmemGenericAllocationHandle, Allocation> allocations;
  std::uint64_t last_serial = 0;
  std::uint64_t opens = 0;
  std::uint64_t pins = 0;
};

Memory& memory() {
  static auto* const only = new Memory;
  return *only;
}

CUdeviceptr as_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

// The last entry that has any of these bytes, or null.
template <typename Entry>
std::pair<const CUdeviceptr, Entry>* touching(std::map<CUdeviceptr, Entry>& entries, CUdeviceptr start,
                                              std::size_t bytes = 1) {
  const auto after = entries.lower_bound(start + bytes);
  if (after == entries.begin()) return nullptr;
  auto& entry = *std::prev(after);
  return entry.first + entry.second.bytes > start ? &entry : nullptr;
}

// Refuses unless one entry has all of these bytes.
template <typename Entry>
std::pair<const CUdeviceptr, Entry>& around(std::map<CUdeviceptr, Entry>& entries, CUdeviceptr start,
                                            std::size_t bytes = 1) {
  auto* const entry = touching(entries, start, bytes);
  require(entry != nullptr && entry->first <= start && start + bytes <= entry->first + entry->second.bytes);
  return *entry;
}

Region& region_at(CUdeviceptr start, Origin origin) {
  auto& [base, region] = around(memory().regions, start);
  require(base == start && region.origin == origin);
  return region;
}

Allocation& allocation_of(CUmemGenericAllocationHandle handle) {
  require(memory().allocations.contains(handle));
  return memory().allocations.at(handle);
}

// The addresses are real, and so differ from all of the host's, but the host may not touch them.
CUdeviceptr reserve(std::size_t bytes) {
  void* found =
      mmap(nullptr, bytes + granularity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(found != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  const std::size_t head = granularity - as_pointer(found) % granularity;
  munmap(found, head);
  const CUdeviceptr start = as_pointer(found) + head;
  memory().reserved.emplace(start, Span{bytes});
  return start;
}

void unreserve(CUdeviceptr start) {
  munmap(reinterpret_cast<void*>(start), memory().reserved.extract(start).mapped().bytes);
}

CUdeviceptr add_region(const Fd& file, Origin origin) {
  const auto backing = std::make_shared<Backing>(file.get());
  Region region{backing->bytes, origin, backing, ++memory().last_serial};
  region.access.fill(CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  return memory().regions.emplace(reserve(backing->bytes), std::move(region)).first->first;
}

void remove_region(CUdeviceptr start) {
  memory().regions.erase(start);
  unreserve(start);
}

CUresult allocate(CUdeviceptr* start, std::size_t bytes, Origin origin) {
  return unsafe_call([&] {
    require(bytes > 0);
    *start = add_region(Backing::create(current_gpu(), bytes), origin);
  });
}

Gpu gpu_in(const CUmemAllocationProp* properties) {
  require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
          properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
          properties->win32HandleMetaData == nullptr &&
          properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return gpu_at(properties->location.id);
}

}  // namespace

std::byte* resolve(Gpu user, CUdeviceptr address, std::size_t bytes, bool for_writing) {
  const std::lock_guard held(state_lock());
  const auto& [base, region] = around(memory().regions, address, bytes);
  require(region.access.at(user) >=
          (for_writing ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ));
  return region.backing->data + (address - base);
}

bool is_on_device(const void* address) {
  const std::lock_guard held(state_lock());
  return touching(memory().reserved, as_pointer(address)) != nullptr;
}

bool is_pinned(const void* address, std::size_t bytes) {
  const std::lock_guard held(state_lock());
  if (touching(memory().pinned, as_pointer(address), bytes) == nullptr) return false;
  around(memory().pinned, as_pointer(address), bytes);
  return true;
}

}  // namespace stand_in

using namespace stand_in;  // NOLINT(google-build-using-namespace)

// ---- For tests: how often this process has done these costly things ----

extern "C" std::uint64_t stand_in_opens() {
  const std::lock_guard held(state_lock());
  return memory().opens;
}

extern "C" std::uint64_t stand_in_pins() {
  const std::lock_guard held(state_lock());
  return memory().pins;
}

// ---- Blocks ----

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return locked_call([&] {
    *free = gpu_bytes - std::min(gpu_bytes, Backing::used_bytes(current_gpu()));
    *total = gpu_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) { return allocate(start, bytes, Origin::allocated); }
CUresult cuMemAllocAsync(CUdeviceptr* start, size_t bytes, CUstream) {
  return allocate(start, bytes, Origin::pooled);
}

CUresult cuMemFree(CUdeviceptr start) {
  const CUresult waited = call([] {
    note_unsafe_call();
    finish_all_work(current_gpu());
  });
  if (waited != CUDA_SUCCESS) return waited;
  return locked_call([&] {
    const auto& [base, region] = around(memory().regions, start);
    require(base == start && (region.origin == Origin::allocated || region.origin == Origin::pooled));
    if (Backing::is_held(region.backing->name, Backing::Role::importer)) {
      std::cerr << "stand-in driver: cuMemFree of a block that another process has open\n";
      std::abort();
    }
    remove_region(start);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return locked_call([&] {
    current_gpu();
    const auto& [base, region] = around(memory().regions, address);
    *start = base;
    *bytes = region.bytes;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return locked_call([&] {
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && touching(memory().pinned, address) != nullptr) {
      *static_cast<unsigned*>(value) = CU_MEMORYTYPE_HOST;
      return;
    }
    const Region& region = around(memory().regions, address).second;
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<unsigned*>(value) = CU_MEMORYTYPE_DEVICE;
    } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(value) = ordinal_of(region.backing->gpu);
    } else if (attribute == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE) {
      *static_cast<bool*>(value) = region.backing->is_rdma_capable;
    } else if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) {
      *static_cast<unsigned long long*>(value) = region.serial;
    } else {
      require(attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE);
      *static_cast<bool*>(value) = region.origin == Origin::allocated;
    }
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr start) {
  return locked_call([&] {
    const Backing& backing = *region_at(start, Origin::allocated).backing;
    require(backing.gpu == current_gpu(), CUDA_ERROR_INVALID_CONTEXT);
    // The name comes last, so that a handle which is cut short or taken for text is no use.
    *handle = {};
    std::ranges::copy_backward(backing.name, std::end(handle->reserved));
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle handle, unsigned flags) {
  return unsafe_call([&] {
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    const Gpu opener = current_gpu();
    std::string name(handle.reserved, sizeof handle.reserved);
    std::erase(name, '\0');
    ++memory().opens;
    for (auto& [base, region] : memory().regions) {
      if (region.backing->name != name) continue;
      require(region.origin == Origin::opened, CUDA_ERROR_INVALID_CONTEXT);
      ++region.opens;
      *start = base;
      return;
    }
    require(Backing::is_held(name, Backing::Role::creator), CUDA_ERROR_INVALID_HANDLE);
    *start = add_region(Backing::import(name), Origin::opened);
    // Only the context that opened it can use it.
    Region& region = memory().regions.at(*start);
    region.access = {};
    region.access.at(opener) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
  return unsafe_call([&] {
    current_gpu();
    if (--region_at(start, Origin::opened).opens == 0) remove_region(start);
  });
}

// ---- Virtual memory ----

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  return call([&] {
    gpu_in(properties);
    *bytes = granularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return unsafe_call([&] {
    require(flags == 0 && bytes > 0 && bytes % granularity == 0);
    Fd file = Backing::create(gpu_in(properties), bytes);
    auto backing = std::make_shared<Backing>(file.get());
    backing->is_rdma_capable = properties->allocFlags.gpuDirectRDMACapable != 0;
    require(!backing->is_rdma_capable || backing->gpu == 0);
    if (properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE) file = Fd();
    *handle = ++memory().last_serial;
    memory().allocations.emplace(*handle, Allocation{std::move(backing), std::move(file)});
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return locked_call([&] { require(memory().allocations.erase(handle) == 1); });
}

// The descriptor is not close-on-exec.
CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return locked_call([&] {
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0 &&
            allocation_of(handle).descriptor);
    const int exported = dup(allocation_of(handle).descriptor.get());
    require(exported >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(descriptor) = exported;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return unsafe_call([&] {
    current_gpu();
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    auto backing = std::make_shared<Backing>(static_cast<int>(as_pointer(descriptor)));
    ++memory().opens;
    *handle = ++memory().last_serial;
    memory().allocations.emplace(*handle, Allocation{std::move(backing), Fd()});
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
  return locked_call([&] {
    require(flags == 0 && bytes > 0 && bytes % granularity == 0 && (alignment & (alignment - 1)) == 0);
    *start = reserve(bytes);
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  return locked_call([&] {
    require(around(memory().reserved, start, bytes).second.bytes == bytes &&
            touching(memory().regions, start, bytes) == nullptr);
    unreserve(start);
  });
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return locked_call([&] {
    const std::shared_ptr<Backing>& backing = allocation_of(handle).backing;
    require(offset == 0, CUDA_ERROR_NOT_SUPPORTED);
    require(flags == 0 && start % granularity == 0 && bytes == backing->bytes &&
            touching(memory().regions, start, bytes) == nullptr);
    around(memory().reserved, start, bytes);
    memory().regions.emplace(start, Region{bytes, Origin::mapped, backing, ++memory().last_serial});
  });
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  return unsafe_call([&] {
    require(region_at(start, Origin::mapped).bytes == bytes);
    memory().regions.erase(start);
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc* grants, size_t count) {
  return locked_call([&] {
    Region& region = region_at(start, Origin::mapped);
    require(region.bytes == bytes);
    for (const CUmemAccessDesc& grant : std::span(grants, count)) {
      require(grant.location.type == CU_MEM_LOCATION_TYPE_DEVICE);
      region.access.at(gpu_at(grant.location.id)) = grant.flags;
    }
  });
}

// ---- Page-locked memory ----

CUresult cuMemHostRegister(void* start, size_t bytes, unsigned) {
  return unsafe_call([&] {
    current_gpu();
    require(bytes > 0 && !is_on_device(start));
    require(touching(memory().pinned, as_pointer(start), bytes) == nullptr,
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    memory().pinned.emplace(as_pointer(start), Span{bytes});
    ++memory().pins;
  });
}

CUresult cuMemHostUnregister(void* start) {
  return unsafe_call([&] {
    current_gpu();
    require(memory().pinned.erase(as_pointer(start)) == 1, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  });
}
