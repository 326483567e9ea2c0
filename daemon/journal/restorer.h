#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "daemon/core/registry.h"
#include "daemon/journal/journal.h"
#include "daemon/journal/lineage.h"
#include "daemon/server/session.h"

namespace tensorbus::journal {
class Holds;
class Route;
class Segment;
class SegmentState;
class Session;
class Ticket;
}  // namespace tensorbus::journal

namespace tensorbus::journal {

struct Contents;

// Builds an empty registry up from a journal. It holds all that it has built, so that nothing is freed before
// the broker is ready to act on that.
class Restorer {
 public:
  // Gives the inherited file of this name, or null.
  using Files = std::function<base::SharedFd(const std::string& name)>;

  // Throws Error or ProtocolError.
  Restorer(core::Registry& registry, std::string_view bytes, Files files, bool is_upgrade);

  Lineage lineage;
  std::vector<Journal::Answer> answers;
  std::map<core::PeerId, base::SharedFd> ghosts;
  std::deque<server::Session> sessions;
  // To be handled again, oldest first. Their sessions count them as open.
  std::multimap<std::uint64_t, std::pair<core::PeerId, wire::Request>> waiting_calls;
  // To be watched again, once their sessions can be told.
  std::vector<core::HandleKey> watched;
  // Those whose memory the store did not keep.
  std::vector<std::string> lost_names;

 private:
  void restore_peers(const Contents& contents);
  void restore_segment(const journal::Segment& saved);
  void restore_uses(const Contents& contents);
  void restore_names(Contents& contents);
  void restore_bindings(const Contents& contents);
  void restore_ends(const Contents& contents);

  void restore_handed_over(journal::Record& record);
  void restore(const journal::SegmentState& saved);
  void restore(const journal::Holds& saved);
  void restore(const journal::Route& saved);
  void restore(const journal::Ticket& saved);
  void restore(journal::Session& saved);

  // These two are null if a segment is missing.
  core::Hold storage_of(const proto::StorageSpec& spec);
  core::SharedBundle bundle_of(wire::Bundle& saved);
  std::vector<core::Hold> storages_in(const std::string& table);
  [[nodiscard]] const core::SharedBundle& bundle_at(std::uint64_t number) const;
  [[nodiscard]] base::SharedFd file_named(const std::string& name) const;
  // Null unless the peer is still connected.
  core::SharedLimit limit_of(core::PeerId peer, core::Resource resource);
  void check_connected(core::PeerId peer) const;

  core::Registry& registry_;
  Files files_;
  bool is_upgrade_;
  std::map<core::SegmentId, std::shared_ptr<core::Segment>> segments_;
  std::vector<core::Hold> storages_;
  std::vector<core::SharedBundle> bundles_;
};

}  // namespace tensorbus::journal
