#include "daemon/core/storages.h"

#include <algorithm>

#include "base/errors.h"
#include "daemon/core/restorer.h"
#include "proto/protocol_error.h"
#include "proto/tables.h"

namespace tensorbus::core {

using proto::ProtocolError;

Storage::Storage(const proto::StorageSpec& spec, std::shared_ptr<Segment> segment, Storages& registry)
    : registry_(registry), state_{spec, std::move(segment)} {
  state_.spec.was_received = false;
  if (state_.segment) state_.segment->occupy(state_.spec);
  registry_.state_.all.emplace(state_.spec.id, this);
  if (state_.segment) registry_.total_for(*this) += state_.spec.bytes;
}

Storage::~Storage() {
  registry_.state_.all.erase(state_.spec.id);
  save(registry_.recorder_, true);
  if (state_.segment) registry_.total_for(*this) -= state_.spec.bytes;
  if (state_.segment) state_.segment->vacate(state_.spec);
  if (state_.binding && state_.binding->segment() != nullptr)
    registry_.state_.usage[state_.binding->spec().device].bound_bytes -= state_.binding->spec().bytes;
}

void Storage::grow(std::uint64_t least_bytes) {
  // A smaller size counts as growth too, since a bundle that gives it must be corrected.
  if (least_bytes == state_.spec.bytes || (state_.has_grown && least_bytes < state_.spec.bytes)) return;
  state_.has_grown = true;
  state_.spec.bytes = std::max(state_.spec.bytes, least_bytes);
  save(registry_.recorder_);
}

void Storage::bind(Hold real) {
  state_.binding = std::move(real);
  save(registry_.recorder_);
  if (state_.binding->segment() != nullptr)
    registry_.state_.usage[state_.binding->spec().device].bound_bytes += state_.binding->spec().bytes;
}

void Storage::save(Recorder& recorder, bool is_gone) const {
  // The spec names the `segment`.
  const auto& [spec, segment, binding, has_grown] = state_;
  if (!binding && !has_grown) return;
  recorder.add(records::Meta{spec, binding ? std::optional(binding->spec()) : std::nullopt, is_gone});
}

void Bundle::write_storages(std::string& table) const {
  if (!storages.empty() && std::ranges::none_of(holds, &Storage::has_grown)) {
    table = storages;
  } else {
    table.clear();
    for (const Hold& storage : holds) proto::append_storage(table, storage->spec());
  }
}

std::uint64_t Bundle::bytes_of(StorageKind kind) const {
  std::uint64_t bytes = 0;
  for (const Hold& storage : holds) {
    if (storage->spec().kind == kind) bytes += storage->spec().bytes;
  }
  return bytes;
}

std::vector<Hold> Storages::admit(PeerId peer, std::span<const proto::StorageSpec> specs) {
  if (was_seated(peer) && !can_admit(peer, specs)) throw UncountedStorage();
  std::vector<Hold> holds;
  holds.reserve(specs.size());
  for (const proto::StorageSpec& spec : specs) holds.push_back(admit(peer, spec));
  return holds;
}

Hold Storages::admit(PeerId peer, const proto::StorageSpec& spec) {
  if (spec.device != proto::host) note_device(peer, spec.device);
  const auto& holds = state_.peers[peer].holds;
  if (const auto held = holds.find(spec.id); held != holds.end()) {
    const Hold& storage = held->second.storage;
    if (!storage->spec().is_same_storage(spec))
      throw ProtocolError("a storage differs from its registration");
    storage->grow(spec.bytes);
    return storage;
  }
  check_may_hold_more(peer);
  if (spec.was_received || state_.all.contains(spec.id))
    throw ProtocolError("a request names a storage that its sender does not hold");
  auto segment = spec.segment == proto::no_segment ? nullptr : segments_.owned(peer, spec.segment);
  if (segment) segment->check_has_room_for(spec);
  auto storage = std::make_shared<Storage>(spec, std::move(segment), *this);
  add_hold(peer, storage);
  return storage;
}

bool Storages::can_admit(PeerId peer, std::span<const proto::StorageSpec> specs) const {
  return std::ranges::all_of(specs, [&](const proto::StorageSpec& spec) {
    if (const auto known = state_.all.find(spec.id); known != state_.all.end())
      return is_held_by(peer, spec.id) && known->second->spec().is_same_storage(spec);
    return !spec.was_received &&
           (spec.segment == proto::no_segment || segments_.is_owned_by(peer, spec.segment));
  });
}

void Storages::note_seated(PeerId peer) {
  if (!std::exchange(state_.peers[peer].was_seated, true)) recorder_.add(records::SeatedPeer{peer});
}

bool Storages::was_seated(PeerId peer) const {
  const auto holder = state_.peers.find(peer);
  return holder != state_.peers.end() && holder->second.was_seated;
}

void Storages::check_may_hold_more(PeerId peer) {
  if (state_.peers[peer].holds.size() < proto::max_held_storages) return;
  throw ProtocolError(fmt::format("a process may hold at most {} storages", proto::max_held_storages));
}

void Storages::note_device(PeerId peer, DeviceId device) {
  std::set<DeviceId>& seen = state_.peers[peer].seen;
  if (seen.contains(device)) return;
  if (seen.size() == proto::max_devices) throw ProtocolError("a client names too many GPUs");
  seen.insert(device);
  recorder_.add(records::Sight{peer, device});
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

void Storages::add_holds(PeerId peer, std::span<const Hold> storages) {
  for (const Hold& storage : storages) add_hold(peer, storage);
}

Storages::CountedHold& Storages::add_hold(PeerId peer, const Hold& storage) {
  PeerHolds& holder = state_.peers[peer];
  CountedHold& hold = holder.holds[storage->spec().id];
  if (hold.count++ == 0) {
    hold.storage = storage;
    holder.bytes[storage->spec().device] += storage->spec().real_bytes();
  }
  record(recorder_, peer, hold);
  return hold;
}

void Storages::release(PeerId peer, proto::StorageId id, std::uint64_t count) {
  PeerHolds& holder = state_.peers[peer];
  const auto held = holder.holds.find(id);
  if (held == holder.holds.end() || held->second.count < count) {
    if (!holder.was_seated) throw ProtocolError("a release is for more holds than its sender has");
    outbox_.report_damage(fmt::format("client {} gave back a hold that no board showed it taking", peer));
    if (held == holder.holds.end()) return;
  }
  held->second.count -= std::min(count, held->second.count);
  record(recorder_, peer, held->second);
  if (held->second.count > 0) return;
  const proto::StorageSpec& spec = held->second.storage->spec();
  holder.bytes[spec.device] -= spec.real_bytes();
  note_released(*held->second.storage);
  holder.holds.erase(held);
}

void Storages::forget(PeerId peer) {
  const auto holder = state_.peers.extract(peer);
  if (holder.empty()) return;
  for (const auto& [id, hold] : holder.mapped().holds) note_released(*hold.storage);
}

void Storages::note_released(const Storage& storage) {
  if (const Segment* segment = storage.segment(); segment != nullptr && segment->is_sealed())
    state_.released_segments.insert(segment->id());
}

Hold Storages::find(proto::StorageId id) const {
  const auto known = state_.all.find(id);
  return known == state_.all.end() ? nullptr : known->second->shared_from_this();
}

bool Storages::is_held_by(PeerId peer, proto::StorageId id) const {
  const auto holder = state_.peers.find(peer);
  return holder != state_.peers.end() && holder->second.holds.contains(id);
}

std::vector<Hold> Storages::held_by(PeerId peer) const {
  std::vector<Hold> held;
  if (const auto holder = state_.peers.find(peer); holder != state_.peers.end()) {
    for (const auto& [id, hold] : holder->second.holds) held.push_back(hold.storage);
  }
  return held;
}

std::vector<Hold> Storages::in_reach_of_gpus(PeerId peer) const {
  std::vector<Hold> in_reach = held_by(peer);
  std::erase_if(in_reach, [peer](const Hold& storage) {
    const Segment* segment = storage->segment();
    return segment == nullptr || !(segment->is_on_device() || segment->is_pinned_by(peer));
  });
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

void Storages::record(Recorder& recorder, PeerId peer, const CountedHold& hold) {
  const auto& [storage, count] = hold;
  // The id is enough to end a hold.
  recorder.add(
      records::Hold{peer, count > 0 ? storage->spec() : proto::StorageSpec{storage->spec().id}, count});
}

void Storages::save(Recorder& recorder) const {
  // The storages give `usage` again, and the holds `bytes`. `released_segments` is taken in each turn.
  const auto& [all, usage, peers, released_segments] = state_;
  for (const auto& [id, storage] : all) storage->save(recorder);
  for (const auto& [peer, holder] : peers) {
    const auto& [holds, bytes, seen, was_seated] = holder;
    if (was_seated) recorder.add(records::SeatedPeer{peer});
    for (const DeviceId device : seen) recorder.add(records::Sight{peer, device});
    for (const auto& [id, hold] : holds) record(recorder, peer, hold);
  }
}

void Storages::restore(Restorer& restorer) {
  for (const auto& [id, saved] : restorer.saved.metas) {
    const Hold meta = restorer.storage_of(saved.storage);
    const Hold real = saved.binding ? restorer.storage_of(*saved.binding) : nullptr;
    check_record(meta->spec().kind == StorageKind::meta && (!real || real->spec().kind != StorageKind::meta),
                 "binding");
    real ? meta->bind(real) : meta->grow(0);
  }
  for (const auto& [peer, holder] : restorer.saved.holders) {
    check_record(restorer.saved.peers.contains(peer), "holder");
    if (holder.was_seated) note_seated(peer);
    for (const DeviceId device : holder.seen) note_device(peer, device);
    for (const auto& [id, hold] : holder.holds)
      add_hold(peer, restorer.storage_of(hold.storage)).count = hold.count;
  }
}

}  // namespace tensorbus::core
