#include "client/src/memory/segment_table.h"

#include "base/errors.h"
#include "client/src/cuda/pins.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {
namespace {

using SharedUnmapped = std::shared_ptr<UnmappedSegment>;

SegmentMemory try_to_map(base::Fd file, proto::SegmentState state) try {
  return std::make_shared<Mapping>(file, state);
} catch (const Error& reason) {
  return std::make_shared<UnmappedSegment>(UnmappedSegment{base::CheckedFd(std::move(file)), state, reason});
}

// The same mapping, which is unpinned before it is unmapped.
SharedMapping unpinned_at_last(SharedMapping mapping) {
  const Mapping* const address = mapping.get();
  return {address, [kept = std::move(mapping)](const Mapping* last) mutable {
            cuda::expire_pins({last->data(), last->bytes()}, std::move(kept));
          }};
}

}  // namespace

template <typename Sort>
const Sort* SegmentTable::find(proto::SegmentId id) const {
  const auto found = segments_.find(id);
  return found == segments_.end() ? nullptr : std::get_if<Sort>(&found->second.memory);
}

template <typename Sort>
const Sort& SegmentTable::at(proto::SegmentId id) const {
  if (const Sort* memory = find<Sort>(id)) return *memory;
  if (const auto* reason = find<Error>(id)) throw Error(*reason);
  if (const auto* unmapped = find<SharedUnmapped>(id)) throw Error((*unmapped)->reason);
  throw proto::ProtocolError("a storage lies in a segment that was never sent, or is of another kind");
}

void SegmentTable::add(proto::SegmentId id, SegmentMemory memory) {
  if (auto* mapping = std::get_if<SharedMapping>(&memory)) *mapping = unpinned_at_last(std::move(*mapping));
  segments_.insert_or_assign(id, Entry{std::move(memory), now_});
  may_have_unused_ = true;
}

bool SegmentTable::receive(const wire::Segment& segment, base::Fd descriptor) try {
  if (is_mapped(segment.id()) || is_unmapped(segment.id())) {
    segments_.at(segment.id()).forgotten_in = 0;
    return true;
  }
  const bool is_borrowed = !segment.ipc_handle().empty();
  if (!descriptor && !is_borrowed) throw base::system_failure("receive shared memory", EMFILE);
  if (segment.has_device()) {
    const cuda::Segment::Facts facts{proto::read_id(segment.device()), segment.bytes(), segment.sealed(),
                                     is_borrowed};
    add(segment.id(), std::make_shared<cuda::Segment>(facts, std::move(descriptor), segment.ipc_handle()));
  } else {
    const auto state = segment.sealed() ? proto::SegmentState::sealed : proto::SegmentState::writable;
    add(segment.id(), try_to_map(std::move(descriptor), state));
    if (is_unmapped(segment.id())) crowded_at_ = 0;
  }
  return true;
} catch (const Error& reason) {
  add(segment.id(), reason);
  crowded_at_ = 0;
  return false;
}

bool SegmentTable::is_mapped(proto::SegmentId id) const { return find<SharedMapping>(id) != nullptr; }

bool SegmentTable::is_unmapped(proto::SegmentId id) const { return find<SharedUnmapped>(id) != nullptr; }

void SegmentTable::map_again(proto::SegmentId id) {
  if (const auto* unmapped = find<SharedUnmapped>(id)) {
    // The broker may have been told to forget it already.
    const std::uint64_t forgotten_in = segments_.at(id).forgotten_in;
    add(id, try_to_map((*unmapped)->file.take(), (*unmapped)->state));
    segments_.at(id).forgotten_in = forgotten_in;
  }
}

std::optional<SegmentMemory> SegmentTable::keep(proto::SegmentId id) const {
  const auto found = segments_.find(id);
  return found == segments_.end() ? std::nullopt : std::optional(found->second.memory);
}

const SharedMapping& SegmentTable::use(proto::SegmentId id) {
  const SharedMapping& found = mapping(id);
  segments_.at(id).used_at = now_;
  return found;
}

void SegmentTable::note_pinned(proto::SegmentId id) {
  if (const auto found = segments_.find(id); found != segments_.end()) found->second.is_pinned = true;
}

// Each storage has a reference to its mapping.
bool SegmentTable::Entry::is_unused() const {
  if (const auto* mapping = std::get_if<SharedMapping>(&memory))
    return !is_pinned && mapping->use_count() == 1;
  if (const auto* unmapped = std::get_if<SharedUnmapped>(&memory)) return unmapped->use_count() == 1;
  return std::holds_alternative<Error>(memory);
}

std::vector<proto::SegmentId> SegmentTable::forget_unused(
    std::uint32_t ticks, std::uint64_t round, const std::function<bool(proto::SegmentId)>& is_owned) {
  std::vector<proto::SegmentId> forgotten;
  std::size_t in_use = 0;
  may_have_unused_ = false;
  for (auto& [id, entry] : segments_) {
    if (!entry.is_unused() || is_owned(id)) {
      entry.used_at = now_;
      ++in_use;
      continue;
    }
    may_have_unused_ = true;
    if (entry.forgotten_in != 0 || now_ - entry.used_at < ticks) continue;
    entry.forgotten_in = round;
    forgotten.push_back(id);
  }
  if (ticks == 0 || crowded_at_ > segments_.size() + in_use + most_spare_mappings)
    crowded_at_ = segments_.size() + in_use + most_spare_mappings;
  return forgotten;
}

void SegmentTable::remove_forgotten(std::uint64_t round) {
  std::erase_if(segments_, [round](const auto& listed) {
    const Entry& entry = listed.second;
    return entry.forgotten_in != 0 && entry.forgotten_in <= round && entry.is_unused();
  });
}

const SharedMapping& SegmentTable::mapping(proto::SegmentId id) const { return at<SharedMapping>(id); }

const SharedGpuSegment& SegmentTable::gpu_segment(proto::SegmentId id) const {
  return at<SharedGpuSegment>(id);
}

void SegmentTable::check_contains(const proto::StorageSpec& storage) const {
  if (storage.segment == proto::no_segment) return;
  const std::uint64_t end = storage.kind == StorageKind::cuda ? gpu_segment(storage.segment)->facts().bytes
                                                              : mapping(storage.segment)->bytes();
  if (storage.offset + storage.bytes > end) throw proto::ProtocolError("a storage lies outside its segment");
}

void SegmentTable::on_owner_gone(proto::SegmentId id) const {
  if (const auto* segment = find<SharedGpuSegment>(id)) (*segment)->mark_owner_gone();
}

void SegmentTable::on_punched(const wire::Pieces& pieces) const {
  const proto::Extent punched = proto::read_pages(pieces);
  if (const auto* mapping = find<SharedMapping>(pieces.segment()))
    cuda::expire_pins({(*mapping)->data() + punched.begin, punched.bytes()});
}

}  // namespace tensorbus::detail
