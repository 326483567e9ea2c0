#include "client/src/memory/segment_table.h"

#include "base/errors.h"
#include "client/src/cuda/pins.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {
namespace {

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
  return found == segments_.end() ? nullptr : std::get_if<Sort>(&found->second);
}

template <typename Sort>
const Sort& SegmentTable::at(proto::SegmentId id) const {
  if (const Sort* memory = find<Sort>(id)) return *memory;
  if (const auto* reason = find<Error>(id)) throw Error(*reason);
  throw proto::ProtocolError("a storage lies in a segment that was never sent, or is of another kind");
}

void SegmentTable::add(proto::SegmentId id, SegmentMemory memory) {
  if (auto* mapping = std::get_if<SharedMapping>(&memory)) *mapping = unpinned_at_last(std::move(*mapping));
  segments_.insert_or_assign(id, std::move(memory));
}

bool SegmentTable::receive(const wire::Segment& segment, base::Fd descriptor) try {
  const bool is_borrowed = !segment.ipc_handle().empty();
  if (!descriptor && !is_borrowed) throw base::system_failure("receive shared memory", EMFILE);
  if (segment.has_device()) {
    const cuda::Segment::Facts facts{proto::read_id(segment.device()), segment.bytes(), segment.sealed(),
                                     is_borrowed};
    add(segment.id(), std::make_shared<cuda::Segment>(facts, std::move(descriptor), segment.ipc_handle()));
  } else {
    const auto state = segment.sealed() ? proto::SegmentState::sealed : proto::SegmentState::writable;
    add(segment.id(), std::make_shared<Mapping>(descriptor, state));
  }
  return true;
} catch (const Error& reason) {
  add(segment.id(), reason);
  return false;
}

std::set<proto::SegmentId> SegmentTable::keep_only(const std::set<proto::SegmentId>& ids) {
  std::set<proto::SegmentId> left;
  std::erase_if(segments_, [&](const auto& entry) {
    const bool stays = ids.contains(entry.first) && !std::holds_alternative<Error>(entry.second);
    if (stays) left.insert(entry.first);
    return !stays;
  });
  return left;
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
  const proto::Pieces punched{pieces.first(), pieces.count()};
  if (const auto* mapping = find<SharedMapping>(pieces.segment()))
    cuda::expire_pins({(*mapping)->data() + punched.offset(), punched.bytes()});
}

}  // namespace tensorbus::detail
