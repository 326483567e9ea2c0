// A libcuda.so.1 for machines with no GPU. It is meant to be harsher than the real one:
//
// - A device pointer faults on the host, new memory is not zero, and a readonly mapping refuses writes.
// - Work on a stream happens only when something waits for it, and no stream waits for another by itself.
// - It refuses what cuda.h says is refused, and aborts on what cuda.h calls undefined.
// - Each call that may spoil the capture of a graph does.
//
// Memory lies in files under $STAND_IN_CUDA_FOLDER, so processes with the same folder have the same two GPUs.
// CUDA_VISIBLE_DEVICES hides and reorders them. There are no kernels.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <mutex>

namespace stand_in {

// Its number on the machine, which need not be its ordinal in this process. Only the first can do RDMA.
using Gpu = std::size_t;

inline constexpr Gpu gpu_count = 2;
inline constexpr std::size_t gpu_bytes = std::size_t{4} << 30;

struct Refusal {
  CUresult result;
};

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{otherwise};
}

// ---- devices.cpp ----

// Runs a call's body, unless the driver has not been started in this very process.
CUresult call(const std::function<void()>& body);
// The same under the lock, which guards all state and is never held while work runs.
CUresult locked_call(const std::function<void()>& body);
// The same for one that cuda.h calls potentially unsafe during a capture.
CUresult unsafe_call(const std::function<void()>& body);
std::recursive_mutex& state_lock();

const std::filesystem::path& folder();
Gpu gpu_at(int ordinal);
int ordinal_of(Gpu gpu);
// Refuses if the thread has no context, or if that has made an illegal access.
Gpu current_gpu();
bool has_context();
void ruin_context(Gpu gpu);

// ---- memory.cpp ----

// Where the host has the bytes that this GPU has at the address. Refuses unless it may use them all.
std::byte* resolve(Gpu user, CUdeviceptr address, std::size_t bytes, bool for_writing);
bool is_on_device(const void* address);
// Refuses bytes that are page-locked in part.
bool is_pinned(const void* address, std::size_t bytes);

// ---- streams.cpp ----

void finish_all_work(Gpu gpu);

struct StreamFacts {
  Gpu gpu;
  bool is_blocking;
};
StreamFacts facts_of(CUstream stream);

// ---- captures.cpp ----

// Each of these invalidates the captures that the call conflicts with, and then refuses.
void note_unsafe_call();
void note_wait_for_context();
void note_wait_for_stream(CUstream stream);
// For a stream that is being given work.
bool is_captured(CUstream stream);

}  // namespace stand_in
