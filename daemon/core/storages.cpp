#include "daemon/core/storages.h"

#include <algorithm>

#include "base/errors.h"
#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {

using proto::ProtocolError;

Storage::Storage(const proto::StorageSpec& spec, std::shared_ptr<Segment> segment, Storages& registry)
    : registry_(registry), state_{spec, std::move(segment)} {
  if (state_.segment) state_.segment->occupy(state_.spec);
  registry_.state_.all.emplace(state_.spec.id, this);
  if (state_.segment) registry_.total_for(*this) += state_.spec.bytes;
}

Storage::~Storage() {
  registry_.state_.all.erase(state_.spec.id);
  if (state_.binding) registry_.recorder_.unbound(state_.spec.id);
  if (state_.segment) registry_.total_for(*this) -= state_.spec.bytes;
  if (state_.segment)
    state_.stranded ? state_.segment->strand(state_.spec) : state_.segment->vacate(state_.spec);
  if (state_.binding && state_.binding->segment() != nullptr)
    registry_.state_.usage[state_.binding->spec().device].bound_bytes -= state_.binding->spec().bytes;
}

void Storage::grow(std::uint64_t least_bytes) {
  // A smaller size shows growth too, from before a restart.
  state_.has_grown = state_.has_grown || least_bytes != state_.spec.bytes;
  state_.spec.bytes = std::max(state_.spec.bytes, least_bytes);
}

void Storage::bind(Hold real) {
  state_.binding = std::move(real);
  if (state_.binding->segment() != nullptr)
    registry_.state_.usage[state_.binding->spec().device].bound_bytes += state_.binding->spec().bytes;
}

void Storage::save(Saver& saver, std::string& table, std::string& stranded_table) const {
  // The spec names the `segment`. Every table is written anew, and so none is out of date for `has_grown` to
  // tell.
  const auto& [spec, segment, binding, stranded, has_grown] = state_;
  if (saver.is_upgrade()) proto::append_storage(stranded ? stranded_table : table, spec);
  if (!binding) return;
  const Binding pair{spec, binding->spec()};
  saver.write(record_of({&pair, 1}));
}

void Bundle::write_to(wire::Bundle& target) const {
  if (!storages.empty() && std::ranges::none_of(holds, &Storage::has_grown)) {
    target.set_storages(storages);
  } else {
    for (const Hold& storage : holds) proto::append_storage(*target.mutable_storages(), storage->spec());
  }
  target.set_nodes(nodes);
  if (!metadata.empty()) target.set_metadata(metadata);
}

std::uint64_t Bundle::bytes_of(StorageKind kind) const {
  std::uint64_t bytes = 0;
  for (const Hold& storage : holds) {
    if (storage->spec().kind == kind) bytes += storage->spec().bytes;
  }
  return bytes;
}

std::vector<Hold> Storages::admit(PeerId peer, std::span<const proto::StorageSpec> specs) {
  std::vector<Hold> holds;
  holds.reserve(specs.size());
  for (const proto::StorageSpec& spec : specs) holds.push_back(admit(peer, spec));
  return holds;
}

Hold Storages::admit(PeerId peer, const proto::StorageSpec& spec) {
  if (spec.device != proto::host) note_device(peer, spec.device);
  const auto& holds = state_.peers[peer].holds;
  if (const auto held = holds.find(spec.id); held != holds.end()) {
    reconcile(*held->second.storage, spec);
    return held->second.storage;
  }
  check_may_hold_more(peer);
  if (state_.all.contains(spec.id))
    throw ProtocolError("a request names a storage that its sender does not hold");
  auto segment = spec.segment == proto::no_segment ? nullptr : segments_.owned(peer, spec.segment);
  auto storage = std::make_shared<Storage>(spec, std::move(segment), *this);
  add_hold(peer, storage);
  return storage;
}

Hold Storages::readmit(PeerId peer, const proto::StorageSpec& spec) {
  if (spec.device != proto::host) note_device(peer, spec.device);
  check_may_hold_more(peer);
  auto segment = spec.segment == proto::no_segment ? nullptr : segments_.inherited(spec.segment);
  Hold storage = find(spec.id);
  if (!storage) storage = std::make_shared<Storage>(spec, segment, *this);
  reconcile(*storage, spec);
  if (segment) segment->note_user(peer);
  add_hold(peer, storage);
  return storage;
}

void Storages::reconcile(Storage& storage, const proto::StorageSpec& spec) {
  if (!storage.spec().is_same_storage(spec)) throw ProtocolError("a storage differs from its registration");
  if (spec.bytes > storage.spec().bytes) recorder_.grown(spec);
  storage.grow(spec.bytes);
}

void Storages::check_may_hold_more(PeerId peer) {
  if (state_.peers[peer].holds.size() < proto::max_held_storages) return;
  throw ProtocolError(fmt::format("a process may hold at most {} storages", proto::max_held_storages));
}

void Storages::note_device(PeerId peer, DeviceId device) {
  std::set<DeviceId>& seen = state_.peers[peer].seen;
  seen.insert(device);
  if (seen.size() > proto::max_devices) throw ProtocolError("a client names too many GPUs");
}

std::vector<DeviceId> Storages::unseen(PeerId peer, const Bundle& bundle) const {
  std::set<DeviceId> devices;
  for (const Hold& storage : bundle.holds) {
    if (storage->spec().device != proto::host) devices.insert(storage->spec().device);
  }
  if (const auto holder = devices.empty() ? state_.peers.end() : state_.peers.find(peer);
      holder != state_.peers.end()) {
    std::erase_if(devices, [&](DeviceId device) { return holder->second.seen.contains(device); });
  }
  return {devices.begin(), devices.end()};
}

bool Storages::refuse_unless_taken(Call call, const Bundle& bundle) {
  const std::vector<DeviceId> devices = unseen(call.peer, bundle);
  if (!devices.empty()) outbox_.refuse_unseen(call, devices);
  return !devices.empty();
}

void Storages::deliver(Call call, const Delivery& delivery) {
  for (const SharedBundle& bundle : delivery.bundles) {
    for (const Hold& storage : bundle->holds) {
      add_hold(call.peer, storage);
      if (Segment* segment = storage->segment()) segment->share_with(call.peer);
    }
  }
  outbox_.deliver(call, delivery);
}

void Storages::inherit(PeerId child, std::span<const Hold> storages) {
  for (const Hold& storage : storages) {
    add_hold(child, storage);
    if (Segment* segment = storage->segment()) segment->note_user(child);
  }
}

Storages::CountedHold& Storages::add_hold(PeerId peer, const Hold& storage) {
  PeerHolds& holder = state_.peers[peer];
  CountedHold& hold = holder.holds[storage->spec().id];
  if (hold.count++ > 0) return hold;
  hold.storage = storage;
  holder.bytes[storage->spec().device] += storage->spec().real_bytes();
  return hold;
}

void Storages::release(PeerId peer, proto::StorageId id, std::uint64_t count) {
  PeerHolds& holder = state_.peers[peer];
  const auto held = holder.holds.find(id);
  if (held == holder.holds.end() || held->second.count < count) {
    throw ProtocolError("a release is for more holds than its sender has");
  }
  held->second.count -= count;
  if (held->second.count > 0) return;
  const proto::StorageSpec& spec = held->second.storage->spec();
  holder.bytes[spec.device] -= spec.real_bytes();
  holder.holds.erase(held);
}

Hold Storages::find(proto::StorageId id) const {
  const auto known = state_.all.find(id);
  return known == state_.all.end() ? nullptr : known->second->shared_from_this();
}

bool Storages::is_held_by(PeerId peer, proto::StorageId id) const {
  const auto holder = state_.peers.find(peer);
  return holder != state_.peers.end() && holder->second.holds.contains(id);
}

std::vector<Hold> Storages::in_reach_of_gpus(PeerId peer) const {
  std::vector<Hold> in_reach;
  const auto holder = state_.peers.find(peer);
  if (holder == state_.peers.end()) return in_reach;
  for (const auto& [id, hold] : holder->second.holds) {
    const Segment* segment = hold.storage->segment();
    if (segment != nullptr && (segment->is_on_device() || segment->is_pinned_by(peer)))
      in_reach.push_back(hold.storage);
  }
  return in_reach;
}

std::uint64_t Storages::bytes_held_by(PeerId peer, DeviceId device) const {
  const auto holder = state_.peers.find(peer);
  if (holder == state_.peers.end()) return 0;
  const auto found = holder->second.bytes.find(device);
  return found == holder->second.bytes.end() ? 0 : found->second;
}

Storages::Usage Storages::usage(DeviceId device) const {
  const auto found = state_.usage.find(device);
  return found == state_.usage.end() ? Usage() : found->second;
}

std::uint64_t& Storages::total_for(const Storage& storage) {
  Usage& usage = state_.usage[storage.spec().device];
  return storage.is_borrowed() ? usage.borrowed_bytes : usage.live_bytes;
}

void Storages::save(Saver& saver) const {
  // The storages give `usage` again.
  const auto& [all, usage, peers] = state_;
  std::string table;
  std::string stranded_table;
  const auto write_tables = [&] {
    for (std::string* full : {&table, &stranded_table}) {
      journal::Record record;
      record.mutable_storages()->set_stranded(full == &stranded_table);
      record.mutable_storages()->mutable_storages()->swap(*full);
      if (!record.storages().storages().empty()) saver.write(record);
    }
  };
  for (const auto& [id, storage] : all) {
    storage->save(saver, table, stranded_table);
    if (table.size() + stranded_table.size() >= most_saved_table_bytes) write_tables();
  }
  write_tables();
  if (!saver.is_upgrade()) return;
  for (const auto& [peer, holder] : peers) save_holds(saver, peer, holder);
}

void Storages::save_holds(Saver& saver, PeerId peer, const PeerHolds& holder) {
  // The holds give `bytes` again.
  const auto& [holds, bytes, seen] = holder;
  journal::Record record;
  record.mutable_peer_state()->set_peer(peer);
  for (const DeviceId device : seen) proto::write_id(*record.mutable_peer_state()->add_seen(), device);
  saver.write(record);

  journal::Holds& saved = *record.mutable_holds();
  for (const auto& [id, hold] : holds) {
    const auto& [storage, count] = hold;
    saved.set_peer(peer);
    proto::append_storage(*saved.mutable_storages(), storage->spec());
    saved.add_counts(count);
    if (saved.storages().size() < most_saved_table_bytes) continue;
    saver.write(record);
    saved.Clear();
  }
  if (saved.counts_size() > 0) saver.write(record);
}

void Storages::restore(Restorer& restorer) {
  for (const journal::Record& record : restorer.handed_over(journal::Record::kStorages)) {
    for (const Hold& storage : restorer.storages_in(record.storages().storages())) {
      if (record.storages().stranded()) storage->strand();
    }
  }
  for (const journal::Record& record : restorer.handed_over(journal::Record::kPeerState)) {
    for (const wire::Id& device : record.peer_state().seen())
      note_device(record.peer_state().peer(), proto::read_id(device));
  }
  for (const journal::Record& record : restorer.handed_over(journal::Record::kHolds)) {
    const journal::Holds& saved = record.holds();
    const std::vector<Hold> held = restorer.storages_in(saved.storages());
    check_record(std::ssize(held) == saved.counts_size(), "list of holds");
    for (int at = 0; const Hold& storage : held) add_hold(saved.peer(), storage).count = saved.counts(at++);
  }
  for (const auto& [id, binding] : restorer.saved.bindings) {
    if (const Hold real = restorer.storage_of(binding.second)) restorer.storage_of(binding.first)->bind(real);
  }
  for (const std::string& table : restorer.saved.grown) {
    for (const proto::StorageSpec& spec : proto::read_storages(table)) restorer.storage_of(spec);
  }
}

}  // namespace tensorbus::core
