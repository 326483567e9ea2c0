#pragma once

#include <algorithm>

#include "daemon/core/storages.h"
#include "proto/bundle.h"

namespace tensorbus::server {

// With the sizes that its storages have now.
inline void write_bundle(wire::Bundle& target, const core::Bundle& bundle) {
  if (!bundle.storages.empty() && std::ranges::none_of(bundle.holds, &core::Storage::has_grown)) {
    target.set_storages(bundle.storages);
  } else {
    for (const core::Hold& storage : bundle.holds)
      proto::append_storage(*target.mutable_storages(), storage->spec());
  }
  target.set_nodes(bundle.nodes);
  if (!bundle.metadata.empty()) target.set_metadata(bundle.metadata);
}

}  // namespace tensorbus::server
