#include "client/src/memory/gpu_allocation.h"

#include "base/text.h"
#include "client/src/cuda/finisher.h"
#include "client/src/memory/new_segment.h"
#include "proto/bundle.h"

namespace tensorbus::cuda {
namespace {

using namespace std::chrono_literals;
using detail::Connection;
using detail::Lock;
using detail::NewSegment;
using detail::SharedStorage;
using detail::Unlocked;

bool is_out_of_memory(const Error& failure) { return failure.code() == ErrorCode::out_of_memory; }

// Other clients may have idle memory, and what the broker has just counted as free may not be unmapped yet.
NewAllocation create_once_there_is_room(Connection& connection, Lock& lock, Gpu& gpu, std::uint64_t bytes) {
  constexpr int attempts = 25;
  for (int attempt = 1;; ++attempt) {
    try {
      const Unlocked unlocked(lock);
      if (attempt > 1) std::this_thread::sleep_for(10ms);
      return create_allocation(gpu, bytes);
    } catch (const Error& failure) {
      if (!is_out_of_memory(failure) || attempt == attempts) throw;
    }
    wire::Request request;
    request.mutable_ask_to_trim();
    if (attempt == 1) connection.notify(request);
  }
}

struct Backing {
  Mapped mapped;
  std::uint64_t bytes;
};

// The quota is taken before the memory, so that a refusal never squeezes the GPU's other users.
Backing back(NewSegment& segment, Connection& connection, Lock& lock, Gpu& gpu, std::uint64_t least_bytes,
             std::uint64_t roomy_bytes) {
  const std::uint64_t unit = granularity(gpu);
  wire::Request request;
  wire::AddDeviceSegment& wanted = *request.mutable_add_device_segment();
  proto::write_id(*wanted.mutable_device(), gpu.uuid());
  wanted.set_device_bytes(gpu.total_bytes());
  wanted.set_bytes(proto::round_up(least_bytes, unit));
  wanted.set_roomy_bytes(proto::round_up(roomy_bytes, unit));
  const std::uint64_t bytes = segment.add(request).segment_bytes();
  segment.reserve(proto::Pieces::covering(0, bytes));
  NewAllocation allocation = create_once_there_is_room(connection, lock, gpu, bytes);
  segment.attach(std::move(allocation.descriptor));
  return {std::move(allocation.mapped), bytes};
}

Arena::Block grow(Connection& connection, Lock& lock, Gpu& gpu, std::uint64_t bytes,
                  std::uint64_t roomy_bytes) {
  NewSegment segment(connection, lock);
  Backing backing = back(segment, connection, lock, gpu, bytes, roomy_bytes);
  segment.keep(
      std::make_shared<Segment>(Segment::Facts{gpu.uuid(), backing.bytes}, std::move(backing.mapped)));
  return connection.device_arena(lock).add_segment(segment.id(), gpu.uuid(), backing.bytes, bytes);
}

// Dropped storages come back by way of the finisher and then the broker.
std::optional<Arena::Block> take_freed(Connection& connection, Lock& lock, const Gpu& gpu,
                                       std::uint64_t bytes, std::uint64_t upcoming,
                                       std::chrono::milliseconds patience) {
  {
    const Unlocked unlocked(lock);
    await_jobs(patience);
  }
  wire::Request request;
  request.mutable_ping();
  connection.call(lock, request);
  return connection.device_arena(lock).take(gpu.uuid(), bytes, upcoming);
}

Arena::Block place(Connection& connection, Lock& lock, Gpu& gpu, std::uint64_t bytes,
                   std::uint64_t upcoming) {
  Arena& arena = connection.device_arena(lock);
  if (const auto block = arena.take(gpu.uuid(), bytes, upcoming)) return *block;
  if (const auto block = take_freed(connection, lock, gpu, bytes, upcoming, 20ms)) return *block;
  try {
    return grow(connection, lock, gpu, bytes, arena.roomy_bytes(gpu.uuid(), upcoming));
  } catch (const Error& failure) {
    if (!is_out_of_memory(failure)) throw;
  }
  // Before refusing, wait for queued work that keeps dropped storages, and ask for no spare room.
  if (const auto block = take_freed(connection, lock, gpu, bytes, upcoming, 10s)) return *block;
  return grow(connection, lock, gpu, bytes, 0);
}

void check_fits(const Gpu& gpu, std::uint64_t bytes) {
  if (bytes <= gpu.total_bytes()) return;
  throw base::error(ErrorCode::out_of_memory, "cannot allocate {} on cuda:{}, which has {} in all",
                    base::describe_bytes(bytes), gpu.index(), base::describe_bytes(gpu.total_bytes()));
}

// `upcoming` is the room for this storage and those that the caller will ask for next.
SharedStorage allocate_among(Connection& connection, Gpu& gpu, std::uint64_t bytes, std::uint64_t upcoming) {
  check_fits(gpu, bytes);
  Lock lock = connection.lock_for_cuda();
  proto::StorageSpec spec{.id = connection.ledger(lock).mint_id(),
                          .kind = StorageKind::cuda,
                          .bytes = bytes,
                          .device = gpu.uuid()};
  if (bytes > 0) {
    const Arena::Block block =
        detail::despite_crashes([&] { return place(connection, lock, gpu, bytes, upcoming); });
    spec.segment = block.segment;
    spec.offset = block.offset;
    connection.throw_if_lost();
  }
  return connection.ledger(lock).obtain(spec, connection);
}

void queue_fill(Gpu& gpu, std::byte* target, const Source& source) {
  source.is_on_host ? gpu.queue_upload(target, source.bytes) : gpu.queue_copy(target, source.bytes);
}

std::uint64_t room_for(std::span<const Source> sources) {
  std::uint64_t room = 0;
  for (const Source& source : sources) room += Arena::padded(source.bytes.size());
  return room;
}

std::vector<SharedStorage> copy_writable(Connection& connection, Gpu& gpu, std::span<const Source> sources,
                                         const std::function<void(std::uint64_t)>& on_copied) {
  std::vector<SharedStorage> copies;
  std::uint64_t upcoming = room_for(sources);
  for (const Source& source : sources) {
    copies.push_back(allocate_among(connection, gpu, source.bytes.size(), upcoming));
    upcoming -= Arena::padded(source.bytes.size());
  }
  for (std::size_t index = 0; index < sources.size(); ++index) {
    queue_fill(gpu, copies[index]->address(), sources[index]);
    on_copied(sources[index].bytes.size());
  }
  gpu.finish_queued();
  return copies;
}

std::vector<SharedStorage> copy_sealed(Connection& connection, Gpu& gpu, std::span<const Source> sources,
                                       const std::function<void(std::uint64_t)>& on_copied) {
  check_fits(gpu, room_for(sources));
  std::vector<SharedStorage> storages;
  Lock lock = connection.lock_for_cuda();
  NewSegment segment(connection, lock);
  const Backing backing = back(segment, connection, lock, gpu, room_for(sources), 0);

  std::vector<proto::StorageSpec> specs;
  std::uint64_t offset = 0;
  for (const Source& source : sources) {
    specs.push_back({connection.ledger(lock).mint_id(), StorageKind::cuda, source.bytes.size(), segment.id(),
                     offset, gpu.uuid()});
    offset += Arena::padded(source.bytes.size());
  }
  try {
    const Unlocked unlocked(lock);
    for (std::size_t index = 0; index < sources.size(); ++index) {
      queue_fill(gpu, backing.mapped.get() + specs[index].offset, sources[index]);
      on_copied(specs[index].bytes);
    }
    gpu.finish_queued();
    set_access(gpu, backing.mapped, backing.bytes, true);
  } catch (...) {
    // A copy that finds its target unmapped ruins the context.
    after_device_work([kept = backing.mapped] {});
    throw;
  }
  segment.seal(specs,
               std::make_shared<Segment>(Segment::Facts{gpu.uuid(), backing.bytes, true}, backing.mapped),
               storages);
  return storages;
}

}  // namespace

SharedStorage allocate(Connection& connection, Gpu& gpu, std::uint64_t bytes, detail::Fill fill) {
  SharedStorage storage = allocate_among(connection, gpu, bytes, bytes);
  if (fill == detail::Fill::zeros && bytes > 0) {
    gpu.queue_zeros({storage->address(), bytes});
    gpu.finish_queued();
  }
  return storage;
}

std::vector<SharedStorage> copy(Connection& connection, Gpu& gpu, std::span<const Source> sources,
                                bool readonly, const std::function<void(std::uint64_t)>& on_copied) {
  return (readonly ? copy_sealed : copy_writable)(connection, gpu, sources, on_copied);
}

}  // namespace tensorbus::cuda
