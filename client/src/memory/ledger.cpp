#include "client/src/memory/ledger.h"

#include "client/src/cuda/pins.h"
#include "client/src/session/connection.h"
#include "proto/protocol_error.h"

namespace tensorbus::detail {

template <typename Sort>
const std::shared_ptr<Sort>& Ledger::segment(proto::SegmentId id) const {
  const auto found = segments_.find(id);
  if (found == segments_.end()) throw proto::ProtocolError("a storage lies in a segment that was never sent");
  if (const auto* reason = std::get_if<Error>(&found->second)) throw Error(*reason);
  if (const auto* memory = std::get_if<std::shared_ptr<Sort>>(&found->second)) return *memory;
  throw proto::ProtocolError("a storage lies in a segment of another kind");
}

void Ledger::check_reachable(const proto::StorageSpec& spec) const {
  if (const auto known = storages_.find(spec.id);
      known != storages_.end() && !known->second->spec.is_same_storage(spec)) {
    throw proto::ProtocolError("a storage has changed since it was first seen");
  }
  if (spec.segment == proto::no_segment) return;
  const std::uint64_t end = spec.kind == StorageKind::cuda
                                ? segment<cuda::Segment>(spec.segment)->facts().bytes
                                : mapping(spec.segment)->bytes();
  if (spec.offset + spec.bytes > end) throw proto::ProtocolError("a storage lies outside its segment");
}

SharedStorage Ledger::find(proto::StorageId id) const {
  const auto known = storages_.find(id);
  return known == storages_.end() ? nullptr : known->second->weak_from_this().lock();
}

SharedStorage Ledger::obtain(const proto::StorageSpec& spec, Connection& connection) {
  if (SharedStorage alive = find(spec.id)) {
    alive->grow(spec.bytes);
    return alive;
  }
  SharedStorage storage;
  if (spec.segment == proto::no_segment) {
    storage = std::make_shared<StorageState>(spec, nullptr, false, nullptr);
  } else if (spec.kind == StorageKind::cuda) {
    const std::shared_ptr<cuda::Segment>& memory = segment<cuda::Segment>(spec.segment);
    storage = std::make_shared<StorageState>(spec, nullptr, memory->facts().readonly, nullptr);
    storage->device_segment = memory;
  } else {
    const std::shared_ptr<const Mapping>& memory = mapping(spec.segment);
    storage = std::make_shared<StorageState>(spec, memory->data() + spec.offset, memory->readonly(), memory);
  }
  storages_.insert_or_assign(spec.id, storage.get());
  storage->connection = connection.shared_from_this();
  storage->era = connection.era();
  return storage;
}

void Ledger::erase(const StorageState& storage) {
  // The id may have arrived again while this object was dying, and then belongs to its successor.
  const auto found = storages_.find(storage.spec.id);
  if (found != storages_.end() && found->second == &storage) storages_.erase(found);
}

void Ledger::release(const proto::StorageSpec& spec, std::uint64_t holds) {
  wire::Release& release = *releases_.mutable_release();
  release.add_id_high(spec.id.high);
  release.add_id_low(spec.id.low);
  release.add_count(holds);
  released_bytes_ += spec.real_bytes();
}

// The owner of this much memory may be about to take fresh pages, which cost far more than a message.
bool Ledger::releases_are_urgent() const {
  constexpr std::uint64_t urgent_bytes = 1 << 20;
  constexpr int urgent_count = 2048;
  return released_bytes_ >= urgent_bytes || releases_.release().count_size() >= urgent_count;
}

void Ledger::clear_releases() {
  releases_.mutable_release()->Clear();
  released_bytes_ = 0;
}

void Ledger::add_segment(proto::SegmentId id, Memory memory) {
  if (auto* mapping = std::get_if<std::shared_ptr<const Mapping>>(&memory))
    *mapping = cuda::unpinned_at_last(std::move(*mapping));
  segments_.insert_or_assign(id, std::move(memory));
}

void Ledger::keep_only_segments(const std::set<proto::SegmentId>& ids) {
  std::erase_if(segments_,
                [&](const auto& entry) { return !ids.contains(entry.first) || !has_segment(entry.first); });
}

bool Ledger::has_segment(proto::SegmentId id) const {
  const auto found = segments_.find(id);
  return found != segments_.end() && !std::holds_alternative<Error>(found->second);
}

const std::shared_ptr<const Mapping>& Ledger::mapping(proto::SegmentId id) const {
  return segment<const Mapping>(id);
}

void Ledger::start_anew() {
  id_prefix_ = proto::random_word();
  // The threads that were destroying these do not exist here.
  std::erase_if(storages_, [](const auto& entry) { return entry.second->weak_from_this().expired(); });
  for (const auto& [id, storage] : storages_) {
    storage->holds = 1;
    storage->left_behind = storage->spec.kind == StorageKind::cuda;
  }
  std::erase_if(storages_, [](const auto& entry) { return entry.second->left_behind; });
  remove_all_segments();
  clear_releases();
}

}  // namespace tensorbus::detail
