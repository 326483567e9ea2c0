#include "client/src/memory/allocation.h"

#include <algorithm>

#include "client/src/memory/gpu_backend.h"
#include "client/src/memory/host_backend.h"
#include "client/src/memory/shared_work.h"

namespace tensorbus::detail {
namespace {

using Specs = std::vector<proto::StorageSpec>;

void ignore_progress(std::uint64_t /*bytes*/) {}

template <typename Work>
auto with_backend(Memory& memory, cuda::Gpu* gpu, std::uint64_t upcoming, const Work& work) {
  if (gpu == nullptr) {
    HostBackend host(memory);
    return work(host);
  }
  GpuBackend on_gpu(memory, *gpu, upcoming);
  return work(on_gpu);
}

Placement place(Backend& backend, std::uint64_t bytes) REQUIRES(connection_lock) {
  if (const auto block = backend.take(bytes)) return {*block, bytes};
  backend.collect_freed(false);
  if (const auto block = backend.take(bytes)) return {*block, bytes};
  try {
    return backend.grow(bytes);
  } catch (const Error& failure) {
    if (failure.code() != ErrorCode::out_of_memory) throw;
    backend.collect_freed(true);
    if (const auto block = backend.take(bytes)) return {*block, bytes};
    if (!backend.give_up_spare_room()) throw;
  }
  return backend.grow(bytes);
}

SharedStorage make_writable(Memory& memory, Backend& backend, std::uint64_t bytes, Fill fill) {
  proto::StorageSpec spec = backend.describe(bytes);
  Placement placement{};
  SharedStorage storage;
  {
    const CallLock lock(memory.link);
    if (bytes > 0) placement = place(backend, bytes);
    memory.link.throw_if_lost();
    spec.id = memory.storages.mint_id();
    spec.segment = placement.block.segment;
    spec.offset = placement.block.offset;
    storage = memory.obtain(spec);
  }
  if (spec.kind == StorageKind::cpu) storage->prepare();
  // The next storage most likely starts here, in memory that has left the cache since its last use.
  if (storage->data != nullptr) __builtin_prefetch(storage->data + bytes, 1);
  if (fill == Fill::zeros && placement.used_bytes > 0) {
    backend.clear(*storage, placement.used_bytes);
    backend.finish(ignore_progress);
  }
  return storage;
}

// Gives the segment room for storages of these sizes.
Specs stage(Memory& memory, Backend& backend, NewSegment& segment, std::span<const std::uint64_t> sizes)
    REQUIRES(connection_lock) {
  // With this bound no sum can wrap, and a sum that has been cut short is still refused.
  constexpr std::uint64_t too_many_bytes = 2 * proto::max_segment_bytes;
  Specs specs;
  std::uint64_t end = 0;
  for (const std::uint64_t bytes : sizes) {
    proto::StorageSpec& spec = specs.emplace_back(backend.describe(bytes));
    spec.id = memory.storages.mint_id();
    spec.offset = proto::round_up(end, backend.alignment(bytes));
    end = std::min(spec.offset + std::min(bytes, too_many_bytes), too_many_bytes);
  }
  backend.stage(segment, end);
  for (proto::StorageSpec& spec : specs) spec.segment = segment.id();
  return specs;
}

std::vector<SharedStorage> copy_sealed(Memory& memory, Backend& backend, std::span<const Source> sources,
                                       const OnCopied& on_copied) {
  std::vector<std::uint64_t> sizes(sources.size());
  std::ranges::transform(sources, sizes.begin(), [](const Source& source) { return source.bytes.size(); });
  const CallLock lock(memory.link);
  NewSegment segment(memory);
  const Specs specs = stage(memory, backend, segment, sizes);
  SegmentMemory sealed;
  {
    const Unlocked unlocked(memory.link.mutex());
    sealed = backend.fill_and_seal(segment, specs, sources, on_copied);
  }
  return segment.seal(specs, std::move(sealed));
}

void let_caller_fill(HostBackend& host, const Specs& specs,
                     const std::function<void(const std::vector<Tensor>&)>& fill) try {
  const std::shared_ptr<Mapping>& mapping = host.staged();
  share_work(proto::Pieces::covering(0, mapping->bytes()).count, [&](std::size_t piece) {
    mapping->populate({piece, 1});
  });
  std::vector<Tensor> tensors;
  for (const proto::StorageSpec& spec : specs)
    tensors.push_back(
        wrap(mapping->data() + spec.offset, {static_cast<std::int64_t>(spec.bytes)}, DType::uint8, mapping));
  fill(tensors);
} catch (...) {
  host.unstage();
  throw;
}

}  // namespace

SharedStorage allocate(Memory& memory, cuda::Gpu* gpu, std::uint64_t bytes, Fill fill) {
  return with_backend(memory, gpu, bytes,
                      [&](Backend& backend) { return make_writable(memory, backend, bytes, fill); });
}

SharedStorage allocate_meta(Memory* memory, std::uint64_t bytes) {
  if (memory == nullptr) return private_meta(bytes);
  const CallLock lock(memory->link);
  return memory->obtain({memory->storages.mint_id(), StorageKind::meta, bytes});
}

std::vector<SharedStorage> copy_to_bus(Memory& memory, cuda::Gpu* gpu, std::span<const Source> sources,
                                       bool readonly, const OnCopied& on_copied) {
  std::uint64_t room = 0;
  for (const Source& source : sources) room += GpuArena::padded(source.bytes.size());
  return with_backend(memory, gpu, room, [&](Backend& backend) {
    if (readonly) return copy_sealed(memory, backend, sources, on_copied);
    std::vector<SharedStorage> copies;
    for (const Source& source : sources) {
      copies.push_back(make_writable(memory, backend, source.bytes.size(), Fill::anything));
      backend.copy(copies.back(), source, on_copied);
    }
    backend.finish(on_copied);
    return copies;
  });
}

std::vector<SharedStorage> fill_sealed(Memory& memory, std::span<const std::uint64_t> sizes,
                                       const std::function<void(const std::vector<Tensor>&)>& fill) {
  HostBackend host(memory);
  const CallLock lock(memory.link);
  NewSegment segment(memory);
  const Specs specs = stage(memory, host, segment, sizes);
  SharedMapping filled;
  {
    const Unlocked unlocked(memory.link.mutex());
    let_caller_fill(host, specs, fill);
    filled = host.seal(segment);
  }
  return segment.seal(specs, filled);
}

}  // namespace tensorbus::detail
