#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/fd.h"
#include "client/src/cuda/gpu.h"

// The driver's two ways of sharing memory between processes.
namespace tensorbus::cuda {

// The start of a GPU's memory in this process. It is unmapped or closed with its last copy.
using Mapped = std::shared_ptr<std::byte>;

// ---- Virtual-memory allocations, which live while any process has a descriptor or a mapping ----

// What an allocation's size must be a multiple of. Throws unavailable if the GPU cannot export any.
std::uint64_t granularity(const Gpu& gpu);

struct NewAllocation {
  base::Fd descriptor;
  Mapped mapped;
};
NewAllocation create_allocation(Gpu& gpu, std::uint64_t bytes);
Mapped import_allocation(Gpu& gpu, const base::Fd& descriptor, std::uint64_t bytes, bool readonly);
void set_access(Gpu& gpu, const Mapped& mapped, std::uint64_t bytes, bool readonly);

// ---- Blocks from cudaMalloc, which live as long as their process lets them ----

struct Block {
  Gpu* gpu;
  std::uint64_t serial;  // This process never has it again, as it may have the address.
  std::byte* base;
  std::uint64_t bytes;
};
// Throws unavailable if the memory cannot be exported.
Block block_around(const void* address);
std::string export_block(const Block& block);
// Not in the process that exported it.
Mapped open_block(Gpu& gpu, const std::string& handle);

}  // namespace tensorbus::cuda
