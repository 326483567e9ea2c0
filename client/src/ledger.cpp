#include "client/src/ledger.h"

#include "client/src/connection.h"
#include "proto/errors.h"

namespace tensorbus::detail {

void Ledger::check_reachable(const proto::StorageSpec& spec) const {
  if (const auto known = storages_.find(spec.id); known != storages_.end() && known->second->spec != spec) {
    throw proto::ProtocolError("a storage has changed since it was first seen");
  }
  if (spec.segment != proto::no_segment && spec.offset + spec.bytes > mapping(spec.segment)->bytes()) {
    throw proto::ProtocolError("a storage lies outside its segment");
  }
}

SharedStorage Ledger::obtain(const proto::StorageSpec& spec, Connection& connection) {
  if (const auto known = storages_.find(spec.id); known != storages_.end()) {
    if (SharedStorage alive = known->second->weak_from_this().lock()) return alive;
  }
  std::shared_ptr<const Mapping> memory = spec.segment == proto::no_segment ? nullptr : mapping(spec.segment);
  std::byte* data = memory ? memory->data() + spec.offset : nullptr;
  const bool readonly = memory && memory->readonly();
  auto storage = std::make_shared<StorageState>(spec, data, readonly, std::move(memory));
  storages_.insert_or_assign(spec.id, storage.get());
  storage->connection = connection.shared_from_this();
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

void Ledger::add_segment(proto::SegmentId id, std::shared_ptr<const Mapping> mapping) {
  segments_.insert_or_assign(id, std::move(mapping));
}

void Ledger::add_unmapped_segment(proto::SegmentId id, const Error& reason) {
  segments_.insert_or_assign(id, reason);
}

const std::shared_ptr<const Mapping>& Ledger::mapping(proto::SegmentId id) const {
  const auto found = segments_.find(id);
  if (found == segments_.end()) throw proto::ProtocolError("a storage lies in a segment that was never sent");
  if (const auto* reason = std::get_if<Error>(&found->second)) throw Error(*reason);
  return std::get<0>(found->second);
}

void Ledger::start_anew() {
  id_prefix_ = proto::random_word();
  // The threads that were destroying these do not exist here.
  std::erase_if(storages_, [](const auto& entry) { return entry.second->weak_from_this().expired(); });
  for (const auto& [id, storage] : storages_) storage->holds = 1;
  remove_all_segments();
  clear_releases();
}

}  // namespace tensorbus::detail
