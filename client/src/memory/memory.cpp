#include "client/src/memory/memory.h"

#include "client/src/cuda/finisher.h"
#include "proto/bundle.h"

namespace tensorbus::detail {

SharedStorage Memory::obtain(const proto::StorageSpec& spec, std::uint64_t holds) {
  const bool has_segment = spec.segment != proto::no_segment;
  const SharedMapping* const mapping =
      has_segment && spec.kind == StorageKind::cpu ? &segments.use(spec.segment) : nullptr;
  const SharedGpuSegment* const on_gpu =
      has_segment && mapping == nullptr ? &segments.gpu_segment(spec.segment) : nullptr;
  auto storage = std::static_pointer_cast<StorageState>(storages.obtain(spec, holds, [&] {
    if (mapping != nullptr) {
      return std::make_shared<StorageState>(spec, (*mapping)->data() + spec.offset, (*mapping)->readonly(),
                                            *mapping, home.shared_from_this());
    }
    auto made = std::make_shared<StorageState>(
        spec, nullptr, on_gpu != nullptr && (*on_gpu)->facts().readonly, nullptr, home.shared_from_this());
    if (on_gpu != nullptr) made->cuda_part.get().segment = *on_gpu;
    return made;
  }));
  storage->grow(spec.bytes);
  if (holds > 0) storage->was_shared = true;
  return storage;
}

void Memory::note_sent(std::span<const SharedStorage> mentioned) {
  for (const SharedStorage& storage : mentioned) {
    // Only a meta storage can differ from what the broker has heard before.
    if (storage->was_shared && storage->spec.kind != StorageKind::meta) continue;
    storage->was_shared = true;
    storages.note_sent(storage->spec_now());
  }
}

void Memory::note_passed_on(std::span<const SharedStorage> sent) const {
  for (const SharedStorage& storage : sent) {
    if (storage->spec.bytes >= StorageHome::urgent_bytes && !arena.has(storage->spec.segment))
      storage->was_passed_on = true;
  }
}

void Memory::note_dropped(proto::StorageId id) {
  constexpr int most_releases_in_a_frame = 2048;
  const std::optional<proto::StorageSpec> unsent = storages.note_dropped(id);
  segments.note_storage_dropped();
  if (releases.count() >= most_releases_in_a_frame) queue_releases();
  if (!unsent || unsent->segment == proto::no_segment || end_loan(id)) return;
  // With no broker, a forked child may have these bytes unannounced. So none is ever reused.
  if (!link.is_lost()) free_block({unsent->segment, unsent->offset, unsent->bytes});
}

void Memory::decline(wire::Reply& reply, proto::HandleId source) {
  wire::Request request;
  wire::GiveBack& values = *request.mutable_give_back();
  values.set_handle(source);
  values.mutable_bundles()->Swap(reply.mutable_bundles());
  if (source != 0 && !values.bundles().empty())
    link.notify(reply.attempt() != 0 ? settlement(source, reply.id(), wire::Settle::UNUSED) : request);
  for (const wire::Bundle& bundle : values.bundles()) {
    for (const proto::StorageSpec& storage : proto::read_storages(bundle.storages()))
      releases.add(storage.id, 1);
  }
  link.note_chore();
}

void Memory::queue_releases() {
  if (releases.count() == 0) return;
  link.queue(releases.request());
  releases.clear();
}

void Memory::send_releases_if_many() {
  constexpr int many = 1024;
  constexpr std::uint64_t many_bytes = 4 << 20;
  if (releases.count() < many && releases.bytes() < many_bytes) return;
  queue_releases();
  link.read_events();
}

void Memory::free_block(const Arena::Block& block) {
  if (gpu_arena.has(block.segment)) gpu_arena.give_back(block);
  if (arena.has(block.segment)) arena.give_back(block);
}

bool Memory::end_loan(proto::StorageId id) {
  std::optional<cuda::Lender::Ended> ended = lender.end(id);
  if (!ended) return false;
  if (ended->was_last_of_block) disown(ended->loan.spec.segment);
  cuda::in_background([doomed = std::move(ended->loan)] {});
  return true;
}

void Memory::disown(proto::SegmentId segment) {
  wire::Request request;
  request.set_disown(segment);
  link.notify(request);
}

void Memory::give_up(proto::SegmentId segment) {
  segments.remove(segment);
  disown(segment);
}

void Memory::make_addresses_free() {
  // The first answer brings all that has been freed. The rest only wait for the trimmer to finish a punch.
  link.sync();
  while (arena.has_idle_out()) link.sync();
  for (const proto::SegmentId empty : arena.remove_empty()) give_up(empty);
  unmapper.unmap_all_unused();
}

void Memory::after_fork_in_child() {
  for (const StorageTable::Object& object : storages.after_fork_in_child())
    static_cast<StorageState*>(object.get())->cuda_part.get().is_left_behind = true;
  for (base::Fd* file : std::exchange(unfinished_files, {})) *file = base::Fd();
  segments = {};
  arena = {};
  gpu_arena = {};
  lender.after_fork_in_child();
}

}  // namespace tensorbus::detail
