#include "client/src/memory/copies.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "client/src/memory/gpu_allocation.h"
#include "client/src/memory/sealed.h"
#include "client/src/meta/storages.h"
#include "client/src/session/connection.h"

namespace tensorbus::detail {
namespace {

using Progress = std::function<void(std::uint64_t)>;

bool is_uploaded(const StorageState& storage, const PutOptions& options) {
  return storage.spec.kind == StorageKind::cpu && options.upload_to.kind() == StorageKind::cuda;
}

// Null for the host.
cuda::Gpu* target_of(const StorageState& storage, const PutOptions& options) {
  if (is_uploaded(storage, options)) return &cuda::Gpu::at(options.upload_to.index());
  return storage.spec.kind == StorageKind::cuda ? &cuda::Gpu::with(storage.spec.device) : nullptr;
}

void await_writes(const std::vector<StorageUse>& uses, Stream stream) {
  std::set<proto::DeviceId> devices;
  for (const StorageUse& use : uses) {
    const StorageState& storage = *use.storage;
    if (storage.spec.kind != StorageKind::cuda) continue;
    storage.check_usable();
    // Nothing here can have written to a bus storage whose address was never asked for.
    if (!storage.connection || storage.is_used_by_device) devices.insert(storage.spec.device);
  }
  for (const proto::DeviceId device : devices) cuda::Gpu::with(device).wait_for(stream);
}

std::vector<SharedStorage> copy_on_host(Connection& connection, const std::vector<cuda::Source>& sources,
                                        bool readonly, const Progress& on_copied) {
  std::vector<std::span<const std::byte>> spans(sources.size());
  std::ranges::transform(sources, spans.begin(), &cuda::Source::bytes);
  if (readonly) return copy_sealed(connection, spans, on_copied);
  std::vector<SharedStorage> copies;
  for (const std::span<const std::byte> source : spans) {
    copies.push_back(allocate(connection, StorageKind::cpu, source.size()));
    std::memcpy(copies.back()->data, source.data(), source.size());
    on_copied(source.size());
  }
  return copies;
}

// What is to be copied to one device. The lists run in step.
struct Batch {
  std::vector<cuda::Source> sources;
  std::vector<std::size_t> uses;
};

}  // namespace

bool must_copy(const StorageState& storage, const Connection& connection, const PutOptions& options) {
  if (storage.spec.kind == StorageKind::meta) return false;
  const bool must_seal = options.readonly && !storage.readonly && storage.spec.bytes > 0;
  return storage.connection.get() != &connection || options.copy == Copy::always || must_seal ||
         is_uploaded(storage, options);
}

std::vector<SharedStorage> bring_to_bus(Connection& connection, const std::vector<StorageUse>& uses,
                                        const PutOptions& options) {
  if (options.upload_to.kind() == StorageKind::meta) throw base::invalid("cannot upload bytes to meta");
  await_writes(uses, options.stream);
  std::vector<SharedStorage> storages(uses.size());
  std::map<cuda::Gpu*, Batch> batches;
  std::uint64_t total = 0;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    StorageState& original = *uses[index].storage;
    const proto::Extent extent = uses[index].extent;
    if (!must_copy(original, connection, options)) {
      const bool is_meta = original.spec.kind == StorageKind::meta;
      if (is_meta) keep_if_twin(original);
      storages[index] = is_meta ? meta_at(connection, original) : original.shared_from_this();
      continue;
    }
    cuda::Gpu* const gpu = target_of(original, options);
    if (extent.bytes() == 0) {
      storages[index] =
          gpu != nullptr ? cuda::allocate(connection, *gpu, 0) : allocate(connection, StorageKind::cpu, 0);
      continue;
    }
    Batch& batch = batches[gpu];
    batch.sources.push_back(
        {{original.address() + extent.begin, extent.bytes()}, original.spec.kind == StorageKind::cpu});
    batch.uses.push_back(index);
    total += extent.bytes();
  }

  std::uint64_t copied = 0;
  const auto on_copied = [&](std::uint64_t bytes) {
    if (options.on_progress) options.on_progress(copied += bytes, total);
  };
  for (const auto& [gpu, batch] : batches) {
    std::vector<SharedStorage> copies =
        despite_crashes([&, target = gpu, &sources = batch.sources, before = copied] {
          copied = before;
          return target != nullptr ? cuda::copy(connection, *target, sources, options.readonly, on_copied)
                                   : copy_on_host(connection, sources, options.readonly, on_copied);
        });
    for (std::size_t at = 0; at < copies.size(); ++at) storages[batch.uses[at]] = std::move(copies[at]);
  }
  return storages;
}

}  // namespace tensorbus::detail
