#include "client/src/cuda/memory.h"

#include <fcntl.h>

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::cuda {
namespace {

using api::Calls;
using api::to_address;
using api::to_pointer;

bool has(const Gpu& gpu, int attribute) {
  int value = 0;
  check(driver().device_attribute(&value, attribute, gpu.device()), "examine a GPU");
  return value != 0;
}

// A network card can be given only memory that was made for that.
api::AllocationProperties properties_for(const Gpu& gpu) {
  return {.location = {.id = gpu.index()},
          .is_rdma_capable = static_cast<std::uint8_t>(has(gpu, api::supports_rdma))};
}

// The handle to an allocation. A mapping does not need it.
struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (allocation != 0) driver().release_allocation(allocation);
  }

  api::Allocation allocation = 0;
};

Mapped map(Gpu& gpu, const Handle& handle, std::uint64_t bytes, bool readonly) {
  api::Pointer start = 0;
  check(driver().reserve_addresses(&start, bytes, granularity(gpu), 0, 0), "reserve GPU addresses");
  const api::Result result = driver().map(start, bytes, 0, handle.allocation, 0);
  Mapped mapped(to_address(start), [&gpu, start, bytes, result](std::byte* /*start*/) {
    gpu.try_calls([&](const Calls& calls) {
      if (result == api::success) calls.unmap(start, bytes);
      calls.free_addresses(start, bytes);
    });
  });
  check(result, "map GPU memory");
  set_access(gpu, mapped, bytes, readonly);
  return mapped;
}

// Attributes differ in width, and the driver writes only their own bytes.
std::uint64_t attribute_of(const void* address, int attribute) {
  std::uint64_t value = 0;
  check(driver().pointer_attribute(&value, attribute, to_pointer(address)),
        "borrow memory that is not a GPU's");
  return value;
}

}  // namespace

std::uint64_t granularity(const Gpu& gpu) {
  if (!has(gpu, api::supports_virtual_memory) || !has(gpu, api::supports_descriptors))
    throw base::error(ErrorCode::unavailable, "cuda:{} cannot export memory as a file descriptor",
                      gpu.index());
  const api::AllocationProperties properties = properties_for(gpu);
  std::size_t bytes = 0;
  check(driver().granularity(&bytes, &properties, api::granularity_minimum), "examine a GPU");
  return bytes;
}

NewAllocation create_allocation(Gpu& gpu, std::uint64_t bytes) {
  const Gpu::Current current(gpu);
  const api::AllocationProperties properties = properties_for(gpu);
  Handle handle;
  check(driver().create_allocation(&handle.allocation, bytes, &properties, 0),
        fmt::format("allocate {} on cuda:{}", base::describe_bytes(bytes), gpu.index()));
  int exported = -1;
  check(driver().export_allocation(&exported, handle.allocation, api::handle_descriptor, 0),
        "export GPU memory");
  base::Fd descriptor(exported);
  // A descriptor that leaks into another program keeps the memory.
  fcntl(exported, F_SETFD, FD_CLOEXEC);
  return {std::move(descriptor), map(gpu, handle, bytes, false)};
}

Mapped import_allocation(Gpu& gpu, const base::Fd& descriptor, std::uint64_t bytes, bool readonly) {
  const Gpu::Current current(gpu);
  Handle handle;
  // The descriptor itself goes in the pointer.
  check(
      driver().import_allocation(&handle.allocation, to_address(static_cast<api::Pointer>(descriptor.get())),
                                 api::handle_descriptor),
      "import GPU memory");
  return map(gpu, handle, bytes, readonly);
}

void set_access(Gpu& gpu, const Mapped& mapped, std::uint64_t bytes, bool readonly) {
  const Gpu::Current current(gpu);
  const auto grant = [&](const Gpu& user) {
    const api::Access access{{.id = user.index()}, readonly ? api::access_read : api::access_read_write};
    return driver().set_access(to_pointer(mapped.get()), bytes, &access, 1);
  };
  check(grant(gpu), "map GPU memory");
  // Enabling peer access covers only cudaMalloc's memory, and frameworks assume that it covers all. A peer
  // that is refused here, as one too many may be, would be refused that too.
  for (const Gpu& peer : Gpu::all()) {
    int can = 0;
    if (&peer != &gpu && driver().can_access_peer(&can, peer.device(), gpu.device()) == api::success &&
        can != 0) {
      grant(peer);
    }
  }
}

Block block_around(const void* address) {
  Gpu& gpu = Gpu::at(static_cast<int>(attribute_of(address, api::pointer_device_ordinal)));
  const Gpu::Current current(gpu);
  if (attribute_of(address, api::pointer_is_ipc_capable) == 0) {
    throw base::error(
        ErrorCode::unavailable,
        "cannot borrow memory that is not from cudaMalloc, such as that of expandable segments or "
        "cudaMallocAsync. Sending it makes a copy instead.");
  }
  api::Pointer base = 0;
  std::size_t bytes = 0;
  check(driver().block_around(&base, &bytes, to_pointer(address)), "find a block of GPU memory");
  return {&gpu, attribute_of(address, api::pointer_buffer_id), to_address(base), bytes};
}

std::string export_block(const Block& block) {
  const Gpu::Current current(*block.gpu);
  api::IpcHandle handle{};
  check(driver().export_block(&handle, to_pointer(block.base)), "export a block of GPU memory");
  return {handle.begin(), handle.end()};
}

Mapped open_block(Gpu& gpu, const std::string& handle) {
  const Gpu::Current current(gpu);
  api::IpcHandle bytes{};
  handle.copy(bytes.data(), bytes.size());
  api::Pointer base = 0;
  check(driver().open_block(&base, bytes, api::ipc_lazy_peer_access),
        "open borrowed GPU memory, which may not reach into another container as a copy of it would");
  return {to_address(base), [&gpu, base](std::byte* /*base*/) {
            gpu.try_calls([&](const Calls& calls) { calls.close_block(base); });
          }};
}

}  // namespace tensorbus::cuda
