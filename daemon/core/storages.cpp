#include "daemon/core/storages.h"

#include <algorithm>

#include "base/errors.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {

using proto::ProtocolError;

Storage::Storage(const proto::StorageSpec& spec, std::shared_ptr<Segment> segment, Storages& registry)
    : spec_(spec), segment_(std::move(segment)), registry_(registry) {
  if (segment_) segment_->occupy(spec_);
  registry_.all_.emplace(spec_.id, this);
  if (segment_) registry_.total_for(*this) += spec_.bytes;
}

Storage::~Storage() {
  registry_.all_.erase(spec_.id);
  if (binding_) registry_.recorder_.unbound(spec_.id);
  if (segment_) registry_.total_for(*this) -= spec_.bytes;
  if (segment_) stranded_ ? segment_->strand(spec_) : segment_->vacate(spec_);
  if (binding_ && binding_->segment_)
    registry_.usage_[binding_->spec_.device].bound_bytes -= binding_->spec_.bytes;
}

void Storage::grow(std::uint64_t least_bytes) {
  // A smaller size shows growth too, from before a restart.
  has_grown_ = has_grown_ || least_bytes != spec_.bytes;
  spec_.bytes = std::max(spec_.bytes, least_bytes);
}

void Storage::bind(Hold real) {
  binding_ = std::move(real);
  if (binding_->segment_) registry_.usage_[binding_->spec_.device].bound_bytes += binding_->spec_.bytes;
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
  const auto& holds = peers_[peer].holds;
  if (const auto held = holds.find(spec.id); held != holds.end()) {
    reconcile(*held->second.storage, spec);
    return held->second.storage;
  }
  check_may_hold_more(peer);
  if (all_.contains(spec.id)) throw ProtocolError("a request names a storage that its sender does not hold");
  auto segment = spec.segment == proto::no_segment ? nullptr : segments_.owned(peer, spec.segment);
  auto storage = std::make_shared<Storage>(spec, std::move(segment), *this);
  add_hold(peer, storage);
  return storage;
}

Hold Storages::readmit(PeerId peer, const proto::StorageSpec& spec) {
  if (spec.device != proto::host) note_device(peer, spec.device);
  check_may_hold_more(peer);
  auto segment = spec.segment == proto::no_segment ? nullptr : segments_.inherited(spec.segment);
  const auto known = all_.find(spec.id);
  Hold storage = known != all_.end() ? known->second->shared_from_this()
                                     : std::make_shared<Storage>(spec, segment, *this);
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
  if (peers_[peer].holds.size() < proto::max_held_storages) return;
  throw ProtocolError(fmt::format("a process may hold at most {} storages", proto::max_held_storages));
}

void Storages::note_device(PeerId peer, DeviceId device) {
  std::set<DeviceId>& seen = peers_[peer].seen;
  seen.insert(device);
  if (seen.size() > proto::max_devices) throw ProtocolError("a client names too many GPUs");
}

std::vector<DeviceId> Storages::unseen(PeerId peer, const Bundle& bundle) const {
  std::set<DeviceId> devices;
  for (const Hold& storage : bundle.holds) {
    if (storage->spec().device != proto::host) devices.insert(storage->spec().device);
  }
  if (const auto holder = devices.empty() ? peers_.end() : peers_.find(peer); holder != peers_.end()) {
    std::erase_if(devices, [&](DeviceId device) { return holder->second.seen.contains(device); });
  }
  return {devices.begin(), devices.end()};
}

bool Storages::has_outgrown(PeerId peer, const Bundle& bundle) const {
  return std::ranges::any_of(bundle.holds, [&](const Hold& storage) {
    const auto holder = storage->has_grown() ? peers_.find(peer) : peers_.end();
    if (holder == peers_.end() || !holder->second.needs_fixed_sizes) return false;
    const auto held = holder->second.holds.find(storage->spec().id);
    return held != holder->second.holds.end() && held->second.first_bytes != storage->spec().bytes;
  });
}

bool Storages::refuse_unless_taken(Call call, const Bundle& bundle) {
  if (has_outgrown(call.peer, bundle)) {
    outbox_.refuse(call, base::error(ErrorCode::unavailable,
                                     "the value has a meta storage that has grown since this process got "
                                     "it, and this client is too old for that. Upgrade tensorbus."));
    return true;
  }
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

void Storages::inherit(PeerId parent, PeerId child, std::span<const Hold> storages) {
  const PeerHolds& parents = peers_[parent];
  peers_[child].needs_fixed_sizes = parents.needs_fixed_sizes;
  for (const Hold& storage : storages) {
    CountedHold& hold = add_hold(child, storage);
    if (Segment* segment = storage->segment()) segment->note_user(child);
    if (const auto held = parents.holds.find(storage->spec().id); held != parents.holds.end())
      hold.first_bytes = held->second.first_bytes;
  }
}

Storages::CountedHold& Storages::add_hold(PeerId peer, const Hold& storage) {
  PeerHolds& holder = peers_[peer];
  CountedHold& hold = holder.holds[storage->spec().id];
  if (hold.count++ > 0) return hold;
  hold.storage = storage;
  hold.first_bytes = storage->spec().bytes;
  holder.bytes[storage->spec().device] += storage->spec().real_bytes();
  return hold;
}

void Storages::release(PeerId peer, proto::StorageId id, std::uint64_t count) {
  PeerHolds& holder = peers_[peer];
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

bool Storages::is_held_by(PeerId peer, proto::StorageId id) const {
  const auto holder = peers_.find(peer);
  return holder != peers_.end() && holder->second.holds.contains(id);
}

std::vector<Hold> Storages::in_reach_of_gpus(PeerId peer) const {
  std::vector<Hold> in_reach;
  const auto holder = peers_.find(peer);
  if (holder == peers_.end()) return in_reach;
  for (const auto& [id, hold] : holder->second.holds) {
    const Segment* segment = hold.storage->segment();
    if (segment != nullptr && (segment->is_on_device() || segment->is_pinned_by(peer)))
      in_reach.push_back(hold.storage);
  }
  return in_reach;
}

std::uint64_t Storages::bytes_held_by(PeerId peer, DeviceId device) const {
  const auto holder = peers_.find(peer);
  if (holder == peers_.end()) return 0;
  const auto found = holder->second.bytes.find(device);
  return found == holder->second.bytes.end() ? 0 : found->second;
}

Storages::Usage Storages::usage(DeviceId device) const {
  const auto found = usage_.find(device);
  return found == usage_.end() ? Usage() : found->second;
}

std::uint64_t& Storages::total_for(const Storage& storage) {
  Usage& usage = usage_[storage.spec().device];
  return storage.is_borrowed() ? usage.borrowed_bytes : usage.live_bytes;
}

}  // namespace tensorbus::core
