#pragma once

#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/core/queue.h"
#include "daemon/core/snapshot.h"

namespace tensorbus::core {

// What each class's restore() reads from, and with which it finds what the classes before it have built. It
// keeps all of that alive, so that nothing is freed before the broker is ready to act on it. Its calls throw
// ProtocolError for records that cannot be true.
struct Restorer {
  Hold storage_of(const proto::StorageSpec& spec);
  std::vector<Hold> storages_in(const std::string& table);
  SharedBundle bundle_at(std::uint64_t number);
  // Null if the peer has gone.
  [[nodiscard]] SharedLimit limit_of(PeerId peer, Resource resource) const;

  Snapshot& saved;
  Accounts& accounts;
  Storages& all_storages;
  // Null for an empty name, and for a file that the store has lost.
  std::function<base::SharedFd(const std::string& name)> file_named;

  std::map<SegmentId, std::shared_ptr<Segment>> segments{};
  std::vector<Hold> storages{};
  std::unordered_map<std::uint64_t, SharedBundle> bundles{};
  // To be watched again, once their sessions can be told.
  std::vector<HandleKey> watched{};
  // Those whose memory the store has lost.
  std::vector<std::string> lost_names{};
};

}  // namespace tensorbus::core
