#include "daemon/core/restorer.h"

#include "proto/tables.h"

namespace tensorbus::core {

Hold Restorer::storage_of(const proto::StorageSpec& spec) {
  if (Hold known = all_storages.find(spec.id)) {
    check_record(known->spec().is_same_storage(spec), "pair of storages with one id");
    known->grow(spec.bytes);
    return known;
  }
  const auto segment = segments.find(spec.segment);
  check_record(spec.segment == proto::no_segment || segment != segments.end(), "storage");
  return storages.emplace_back(std::make_shared<Storage>(
      spec, spec.segment == proto::no_segment ? nullptr : segment->second, all_storages));
}

std::vector<Hold> Restorer::storages_in(const std::string& table) {
  std::vector<Hold> holds;
  for (const proto::StorageSpec& spec : proto::read_storages(table)) holds.push_back(storage_of(spec));
  return holds;
}

SharedBundle Restorer::bundle_at(std::uint64_t number) {
  SharedBundle& bundle = bundles[number];
  if (bundle) return bundle;
  const auto found = saved.bundles.find(number);
  check_record(found != saved.bundles.end(), "value");
  records::Bundle& content = found->second;
  bundle = std::make_shared<Bundle>(Bundle{storages_in(content.storages), std::move(content.storages),
                                           std::move(content.nodes), std::move(content.metadata), number,
                                           content.failed_attempts});
  return bundle;
}

SharedLimit Restorer::limit_of(PeerId peer, Resource resource) const {
  return saved.peers.contains(peer) ? accounts.limit(peer, resource) : nullptr;
}

}  // namespace tensorbus::core
