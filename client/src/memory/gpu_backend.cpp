#include "client/src/memory/gpu_backend.h"

#include <thread>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/cuda/finisher.h"
#include "proto/bundle.h"

namespace tensorbus::detail {

proto::StorageSpec GpuBackend::describe(std::uint64_t bytes) const {
  if (bytes > gpu_.total_bytes()) {
    throw base::error(ErrorCode::out_of_memory, "cannot allocate {} on cuda:{}, which has {} in all",
                      base::describe_bytes(bytes), gpu_.index(), base::describe_bytes(gpu_.total_bytes()));
  }
  return {.id = {}, .kind = StorageKind::cuda, .bytes = bytes, .device = gpu_.uuid()};
}

std::optional<Arena::Block> GpuBackend::take(std::uint64_t bytes) {
  return memory_.gpu_arena.take(gpu_.uuid(), bytes, upcoming_);
}

// A dropped storage first waits in the finisher for the GPU's queued work. Then its release goes to the
// broker, which reports it free ahead of its answer to the ping.
void GpuBackend::collect_freed(bool is_last_try) {
  {
    const Unlocked unlocked(memory_.link.mutex());
    cuda::await_jobs(std::chrono::milliseconds(is_last_try ? 10'000 : 20));
  }
  memory_.link.begin_call();
  wire::Request request;
  request.mutable_ping();
  memory_.link.call(request);
}

Placement GpuBackend::grow(std::uint64_t bytes) {
  NewSegment segment(memory_);
  const std::uint64_t roomy_bytes =
      wants_spare_room_ ? memory_.gpu_arena.roomy_bytes(gpu_.uuid(), upcoming_) : 0;
  Backing backing = back(segment, bytes, roomy_bytes);
  segment.keep(std::make_shared<cuda::Segment>(cuda::Segment::Facts{gpu_.uuid(), backing.bytes},
                                               std::move(backing.mapped)));
  return {memory_.gpu_arena.add_segment(segment.id(), gpu_.uuid(), backing.bytes, bytes), bytes};
}

// The quota is taken before the memory, so that a refusal never squeezes the GPU's other users.
GpuBackend::Backing GpuBackend::back(NewSegment& segment, std::uint64_t least_bytes,
                                     std::uint64_t roomy_bytes) {
  const std::uint64_t unit = cuda::granularity(gpu_);
  wire::Request request;
  wire::AddDeviceSegment& wanted = *request.mutable_add_device_segment();
  proto::write_id(*wanted.mutable_device(), gpu_.uuid());
  wanted.set_device_bytes(gpu_.total_bytes());
  wanted.set_bytes(proto::round_up(least_bytes, unit));
  wanted.set_roomy_bytes(proto::round_up(roomy_bytes, unit));
  const std::uint64_t bytes = segment.add(request).segment_bytes();
  reserve_pieces(memory_.link, segment.id(), proto::Pieces::covering(0, bytes));
  cuda::NewAllocation allocation = create_once_there_is_room(bytes);
  segment.attach(std::move(allocation.descriptor));
  return {std::move(allocation.mapped), bytes};
}

// Other clients may have idle memory, and what the broker has just counted as free may not be unmapped yet.
cuda::NewAllocation GpuBackend::create_once_there_is_room(std::uint64_t bytes) {
  constexpr int attempts = 25;
  for (int attempt = 1;; ++attempt) {
    try {
      const Unlocked unlocked(memory_.link.mutex());
      if (attempt > 1) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      return cuda::create_allocation(gpu_, bytes);
    } catch (const Error& failure) {
      if (failure.code() != ErrorCode::out_of_memory || attempt == attempts) throw;
    }
    wire::Request request;
    request.mutable_ask_to_trim();
    if (attempt == 1) memory_.link.notify(request);
  }
}

void GpuBackend::clear(StorageState& storage, std::uint64_t bytes) {
  gpu_.queue_zeros({storage.address(), bytes});
}

// Nothing is queued until all storages have been made. Otherwise a refusal of the last could return to a
// caller that frees its tensors while the first copy still reads them.
void GpuBackend::copy(const SharedStorage& storage, const Source& source, const OnCopied& /*on_copied*/) {
  copies_.emplace_back(storage, source);
  upcoming_ -= GpuArena::padded(source.bytes.size());
  wants_spare_room_ = true;
}

void GpuBackend::finish(const OnCopied& on_copied) {
  for (const auto& [storage, source] : copies_) queue_copy(storage->address(), source, on_copied);
  gpu_.finish_queued();
}

void GpuBackend::queue_copy(std::byte* target, const Source& source, const OnCopied& on_copied) {
  source.is_on_host ? gpu_.queue_upload(target, source.bytes) : gpu_.queue_copy(target, source.bytes);
  on_copied(source.bytes.size());
}

void GpuBackend::stage(NewSegment& segment, std::uint64_t bytes) {
  staged_ = back(segment, describe(bytes).bytes, 0);
}

SegmentMemory GpuBackend::fill_and_seal(const NewSegment& /*segment*/,
                                        std::span<const proto::StorageSpec> specs,
                                        std::span<const Source> sources, const OnCopied& on_copied) try {
  for (std::size_t index = 0; index < sources.size(); ++index)
    queue_copy(staged_.mapped.get() + specs[index].offset, sources[index], on_copied);
  gpu_.finish_queued();
  cuda::set_access(gpu_, staged_.mapped, staged_.bytes, true);
  return std::make_shared<cuda::Segment>(cuda::Segment::Facts{gpu_.uuid(), staged_.bytes, true},
                                         staged_.mapped);
} catch (...) {
  // A queued copy that found its target unmapped would ruin the context.
  cuda::after_device_work([kept = staged_.mapped] {});
  throw;
}

}  // namespace tensorbus::detail
