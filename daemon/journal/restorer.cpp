// What outlasts a crash. handed_over.cpp has the rest.
#include "daemon/journal/restorer.h"

#include "daemon/journal/records.h"
#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::journal {
namespace {

using core::ChannelState;
using proto::ProtocolError;

}  // namespace

Restorer::Restorer(core::Registry& registry, std::string_view bytes, Files files, bool is_upgrade)
    : registry_(registry), files_(std::move(files)), is_upgrade_(is_upgrade) {
  Contents contents(bytes);
  const journal::Start& start = contents.start;
  lineage = {start.first_broker_id(), start.crashes() + (is_upgrade_ ? 0 : 1), start.last_peer()};
  answers = std::move(contents.answers);
  registry_.names_.last_version_ = start.last_version();
  registry_.segments_.last_id_ = start.last_segment();
  registry_.channels_.last_serial_ =
      is_upgrade_ ? start.last_serial() : lineage.crashes * core::Channels::serials_in_a_life;

  restore_peers(contents);
  for (const auto& [id, segment] : contents.segments) restore_segment(segment);
  restore_uses(contents);
  if (is_upgrade_) {
    for (journal::Record& record : contents.handed_over) restore_handed_over(record);
  }
  restore_names(contents);
  restore_bindings(contents);
  restore_ends(contents);
  for (const std::string& table : contents.grown) {
    for (const proto::StorageSpec& spec : proto::read_storages(table)) storage_of(spec);
  }
}

void Restorer::restore_peers(const Contents& contents) {
  for (const auto& [id, peer] : contents.peers) {
    if (!is_upgrade_ || peer.is_ghost()) {
      base::SharedFd socket = files_(store::file_name(store::FileKind::client, id));
      if (!socket) continue;
      ghosts.emplace(id, std::move(socket));
      registry_.ghosts_.insert(id);
    }
    registry_.peers_.emplace(id, peer.description());
  }
}

void Restorer::restore_segment(const journal::Segment& saved) {
  if (saved.state() > static_cast<std::uint32_t>(proto::SegmentState::sealed) ||
      saved.bytes() > proto::max_segment_bytes)
    throw ProtocolError("the journal has an impossible segment");
  core::SegmentFile file{nullptr, saved.bytes(), static_cast<proto::SegmentState>(saved.state()),
                         proto::read_id(saved.device()), saved.ipc_handle()};
  const bool is_staged = file.state == proto::SegmentState::staged;
  const bool is_borrowed = !file.ipc_handle.empty();
  if (is_staged && !is_upgrade_) return;
  file.descriptor = files_(segment_file_name(saved.id(), file.state));
  if (!file.descriptor && !is_borrowed && !(is_staged && file.device != proto::host)) return;

  core::Segments& segments = registry_.segments_;
  if (file.device != proto::host) segments.add_device(file.device, saved.device_quota());
  const bool has_owner = registry_.peers_.contains(saved.owner()) && (is_upgrade_ || is_borrowed);
  const auto segment =
      segments.make(saved.id(), has_owner ? std::optional(saved.owner()) : std::nullopt, std::move(file), {});
  if (has_owner) segments.owned_.emplace(std::pair(saved.owner(), saved.id()), segment);
  segment->inherited_ = true;
  if (segment->is_on_device() && !is_borrowed) segment->recharge(saved.bytes());
  segments_.emplace(saved.id(), segment);
}

void Restorer::restore_uses(const Contents& contents) {
  for (const auto& [id, peer] : contents.uses) {
    const auto segment = segments_.find(id);
    if (segment == segments_.end() || !registry_.peers_.contains(peer)) continue;
    segment->second->users_.insert(peer);
    if (ghosts.contains(peer))
      registry_.segments_.kept_for_ghosts_.emplace(std::pair(peer, id), segment->second);
  }
}

void Restorer::restore_names(Contents& contents) {
  for (auto& [name, saved] : contents.names) {
    core::SharedBundle bundle = bundle_of(*saved.mutable_bundle());
    if (!bundle) {
      lost_names.push_back(name);
      continue;
    }
    core::Names::Entry& entry = registry_.names_.entries_[name];
    entry.charge = {limit_of(saved.payer(), core::Resource::kept_bytes), bundle->weight()};
    entry.stored = {std::move(bundle), saved.readonly(),
                    saved.has_tag() ? std::optional(saved.tag()) : std::nullopt};
    entry.version = saved.version();
    ++registry_.names_.count_;
  }
}

void Restorer::restore_bindings(const Contents& contents) {
  for (const auto& [id, binding] : contents.bindings) {
    const core::Hold real = storage_of(binding.second);
    if (!real) continue;
    const core::Hold meta = storage_of(binding.first);
    meta->bind(real);
    if (!is_upgrade_ && !ghosts.empty()) registry_.kept_for_ghosts_.push_back(meta);
  }
}

void Restorer::restore_ends(const Contents& contents) {
  core::Channels& channels = registry_.channels_;
  for (const auto& [serial, saved] : contents.ends) {
    if (saved.state() == 0 || saved.state() > static_cast<std::uint32_t>(ChannelState::deleted))
      throw ProtocolError("the journal has an impossible end of a channel");
    const core::ChannelEnd end{saved.name(), serial, static_cast<ChannelState>(saved.state()),
                               saved.capacity()};
    const std::pair key(core::Channels::Kind::channel, end.name);
    const auto listed = channels.routes_.find(key);
    if (listed != channels.routes_.end() && listed->second->serial == serial) continue;
    if (end.state != ChannelState::finished) {
      channels.recent_ends_.push_back(end);
      if (channels.recent_ends_.size() > proto::max_remembered_ends) channels.recent_ends_.pop_front();
    } else if (listed == channels.routes_.end()) {
      // Its sender may have gone, and a receiver that came later would wait for ever.
      auto route = std::make_shared<core::Channels::Route>(
          core::Channels::Route{key.first, end.name, serial, end.state});
      route->queues.emplace_back(end.capacity, false, nullptr, registry_.storages_, channels.outbox_);
      route->lost_values = true;
      channels.routes_.emplace(key, std::move(route));
    }
  }
}

core::Hold Restorer::storage_of(const proto::StorageSpec& spec) {
  core::Storages& storages = registry_.storages_;
  if (const auto known = storages.all_.find(spec.id); known != storages.all_.end()) {
    core::Storage& storage = *known->second;
    if (!storage.spec().is_same_storage(spec)) throw ProtocolError("the journal has two storages of one id");
    storage.grow(spec.bytes);
    return storage.shared_from_this();
  }
  const auto segment = segments_.find(spec.segment);
  if (spec.segment != proto::no_segment && segment == segments_.end()) return nullptr;
  return storages_.emplace_back(std::make_shared<core::Storage>(
      spec, spec.segment == proto::no_segment ? nullptr : segment->second, storages));
}

core::SharedBundle Restorer::bundle_of(wire::Bundle& saved) {
  std::vector<core::Hold> holds;
  for (const proto::StorageSpec& spec : proto::read_storages(saved.storages())) {
    if (!holds.emplace_back(storage_of(spec))) return nullptr;
  }
  return std::make_shared<core::Bundle>(core::Bundle{std::move(holds), std::move(*saved.mutable_storages()),
                                                     std::move(*saved.mutable_nodes()), saved.metadata()});
}

core::SharedLimit Restorer::limit_of(core::PeerId peer, core::Resource resource) {
  return registry_.peers_.contains(peer) && !ghosts.contains(peer) ? registry_.accounts_.limit(peer, resource)
                                                                   : nullptr;
}

}  // namespace tensorbus::journal
