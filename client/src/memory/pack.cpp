#include "client/src/memory/pack.h"

#include <map>
#include <set>

#include "base/errors.h"
#include "client/src/codec/encode.h"
#include "client/src/memory/allocation.h"
#include "client/src/memory/unchanged.h"
#include "client/src/meta/twins.h"

namespace tensorbus::detail {
namespace {

bool is_uploaded(const StorageState& storage, const PutOptions& options) {
  return storage.spec.kind == StorageKind::cpu && options.upload_to.kind() == StorageKind::cuda;
}

bool must_copy(const StorageState& storage, const Memory& memory, const PutOptions& options) {
  if (storage.spec.kind == StorageKind::meta) return false;
  const bool must_seal = options.readonly && !storage.readonly && storage.spec.bytes > 0;
  return storage.home.get() != &memory.home || options.copy == Copy::always || must_seal ||
         is_uploaded(storage, options);
}

void check_may_send(const StorageState& storage, const Memory& memory, const PutOptions& options) {
  if (options.copy != Copy::never || !must_copy(storage, memory, options)) return;
  if (storage.home && storage.home.get() != &memory.home)
    throw base::invalid(
        "its storage belongs to another broker, or to a connection that has ended. Send a copy of it.");
  const char* const lack = options.readonly && !storage.readonly ? "not sealed" : "not on the GPU";
  throw base::invalid("its storage is {}, and the call forbids a copy",
                      storage.home ? lack : "not on this bus");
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
    // This process cannot have written to a bus storage whose address it has never asked for.
    if (!storage.home || storage.is_used_by_device()) devices.insert(storage.spec.device);
  }
  for (const proto::DeviceId device : devices) cuda::Gpu::with(device).wait_for(stream);
}

// What is to be copied to one device. The lists run in step.
struct Batch {
  std::vector<Source> sources;
  std::vector<std::size_t> uses;
};

// The storage on the bus that stands for each use.
std::vector<SharedStorage> bring_to_bus(Memory& memory, const std::vector<StorageUse>& uses,
                                        const PutOptions& options, const Value* previous) {
  if (options.upload_to.kind() == StorageKind::meta)
    throw base::invalid("cannot upload bytes to {}", options.upload_to.name());
  await_writes(uses, options.stream);
  std::vector<SharedStorage> storages = previous != nullptr ? find_unchanged(uses, *previous, memory.home)
                                                            : std::vector<SharedStorage>(uses.size());
  std::map<cuda::Gpu*, Batch> batches;
  std::uint64_t total = 0;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (storages[index]) continue;
    StorageState& original = *uses[index].storage;
    const proto::Extent extent = uses[index].extent;
    if (original.spec.kind == StorageKind::meta) {
      if (meta::StoragePart* part = original.meta_part.find()) meta::keep_if_twin(*part);
      storages[index] = meta_at(memory, original);
    } else if (!must_copy(original, memory, options)) {
      storages[index] = original.shared_from_this();
    } else if (extent.bytes() == 0) {
      storages[index] = allocate(memory, target_of(original, options), 0);
    } else {
      Batch& batch = batches[target_of(original, options)];
      batch.sources.push_back(
          {{original.address() + extent.begin, extent.bytes()}, original.spec.kind == StorageKind::cpu});
      batch.uses.push_back(index);
      total += extent.bytes();
    }
  }

  // A long copy would hold up an event loop as a wait does.
  constexpr std::uint64_t most_bytes_in_a_loop = 16 << 20;
  if (total > most_bytes_in_a_loop && ParkedCall::of_this_thread() != nullptr) throw would_block();
  std::uint64_t copied = 0;
  const auto on_copied = [&](std::uint64_t bytes) {
    if (options.on_progress) options.on_progress(copied += bytes, total);
  };
  for (const auto& [gpu, batch] : batches) {
    std::vector<SharedStorage> copies = copy_to_bus(memory, gpu, batch.sources, options.readonly, on_copied);
    for (std::size_t at = 0; at < copies.size(); ++at) storages[batch.uses[at]] = std::move(copies[at]);
  }
  return storages;
}

}  // namespace

std::vector<SharedStorage> pack(Memory& memory, const Value& value, const PutOptions& options,
                                wire::Bundle& bundle, const Value* previous) {
  const Survey surveyed =
      survey(value, [&](const StorageState& storage) { check_may_send(storage, memory, options); });
  std::vector<SharedStorage> storages = bring_to_bus(memory, surveyed.uses, options, previous);
  encode(value, surveyed, storages, *bundle.mutable_storages(), *bundle.mutable_nodes());
  check_encoded_size(bundle.storages().size() + bundle.nodes().size() + options.metadata.size());
  if (!options.metadata.empty()) bundle.set_metadata(options.metadata);
  return storages;
}

SharedStorage meta_at(Memory& memory, StorageState& meta) {
  if (meta.home.get() == &memory.home) return meta.shared_from_this();
  meta::StoragePart& part = meta.meta_part.get();
  SharedStorage proxy = part.proxy_at(&memory.home);
  if (!proxy) {
    const SharedStorage candidate = allocate_meta(&memory, meta.size_bytes());
    if (!meta.home) candidate->meta_part.get().original = meta.weak_from_this();
    proxy = part.add_proxy(&memory.home, candidate);
  }
  proxy->grow(meta.size_bytes());
  return proxy;
}

}  // namespace tensorbus::detail
