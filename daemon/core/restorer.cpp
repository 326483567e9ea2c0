#include "daemon/core/restorer.h"

#include <algorithm>

#include <fmt/format.h>

#include "proto/bundle.h"
#include "proto/protocol_error.h"

namespace tensorbus::core {
namespace {

void apply_name(Snapshot& snapshot, journal::Name& name) {
  snapshot.counters.set_last_version(std::max(snapshot.counters.last_version(), name.version()));
  if (name.has_token()) snapshot.answers.emplace_back(proto::read_id(name.token()), name.version());
  if (name.has_bundle()) {
    snapshot.names[name.name()].Swap(&name);
  } else {
    snapshot.names.erase(name.name());
  }
}

void apply_bindings(Snapshot& snapshot, const journal::Bindings& tables) {
  const std::vector<proto::StorageSpec> metas = proto::read_storages(tables.metas());
  const std::vector<proto::StorageSpec> reals = proto::read_storages(tables.reals());
  for (std::size_t at = 0; at < metas.size(); ++at) {
    check_record(
        at < reals.size() && metas[at].kind == StorageKind::meta && reals[at].kind != StorageKind::meta,
        "binding");
    snapshot.bindings.try_emplace(metas[at].id, metas[at], reals[at]);
  }
}

}  // namespace

void check_record(bool is_possible, const char* what) {
  if (!is_possible) throw proto::ProtocolError(fmt::format("the journal has an impossible {}", what));
}

void Snapshot::apply(journal::Record& record) {
  using journal::Record;
  switch (record.body_case()) {
    case Record::kStart:
      counters = record.start();
      return;
    case Record::kPeer:
      counters.set_last_peer(std::max(counters.last_peer(), record.peer().id()));
      peers[record.peer().id()] = record.peer();
      return;
    case Record::kPeerGone:
      peers.erase(record.peer_gone());
      return;
    case Record::kSegment:
      counters.set_last_segment(std::max(counters.last_segment(), record.segment().id()));
      segments[record.segment().id()] = record.segment();
      return;
    case Record::kSegmentGone:
      segments.erase(record.segment_gone());
      return;
    case Record::kUse:
      uses.emplace(record.use().segment(), record.use().peer());
      return;
    case Record::kName:
      return apply_name(*this, *record.mutable_name());
    case Record::kBindings:
      return apply_bindings(*this, record.bindings());
    case Record::kUnbound:
      bindings.erase(proto::read_id(record.unbound()));
      return;
    case Record::kGrown:
      return grown.push_back(record.grown());
    case Record::kEnd:
      ends[record.end().serial()] = record.end();
      return;
    case Record::kAnswer:
      answers.emplace_back(proto::read_id(record.answer().token()), record.answer().number());
      return;
    default:
      return handed_over[record.body_case()].push_back(std::move(record));
  }
}

std::span<journal::Record> Restorer::handed_over(journal::Record::BodyCase kind) {
  if (!is_upgrade) return {};
  return saved.handed_over[kind];
}

Hold Restorer::storage_of(const proto::StorageSpec& spec) {
  if (Hold known = all_storages.find(spec.id)) {
    check_record(known->spec().is_same_storage(spec), "pair of storages with one id");
    known->grow(spec.bytes);
    return known;
  }
  const auto segment = segments.find(spec.segment);
  if (spec.segment != proto::no_segment && segment == segments.end()) return nullptr;
  return storages.emplace_back(std::make_shared<Storage>(
      spec, spec.segment == proto::no_segment ? nullptr : segment->second, all_storages));
}

SharedBundle Restorer::bundle_of(wire::Bundle& bundle) {
  std::vector<Hold> holds;
  for (const proto::StorageSpec& spec : proto::read_storages(bundle.storages())) {
    if (!holds.emplace_back(storage_of(spec))) return nullptr;
  }
  return std::make_shared<Bundle>(Bundle{std::move(holds), std::move(*bundle.mutable_storages()),
                                         std::move(*bundle.mutable_nodes()), bundle.metadata()});
}

std::vector<Hold> Restorer::storages_in(const std::string& table) {
  std::vector<Hold> holds;
  for (const proto::StorageSpec& spec : proto::read_storages(table))
    check_record(holds.emplace_back(storage_of(spec)) != nullptr, "storage");
  return holds;
}

const SharedBundle& Restorer::bundle_at(std::uint64_t number) const {
  check_record(number < bundles.size(), "value");
  return bundles[number];
}

SharedLimit Restorer::limit_of(PeerId peer, Resource resource) const {
  return connected.contains(peer) ? accounts.limit(peer, resource) : nullptr;
}

}  // namespace tensorbus::core
