#pragma once

#include <map>
#include <optional>
#include <set>

#include "daemon/core/registry.h"
#include "daemon/journal/contents.h"
#include "daemon/journal/gatherer.h"

namespace tensorbus::server {

// Tells how long a client has its memory. Its socket cannot: a daemon closes all its
// descriptors and lives on.
//
// A client's *mark* is an empty memfd of which it alone has a shared mapping. The kernel refuses to seal that
// against writing until the mapping has gone, which is when the client exits or execs.
class Marks {
 public:
  Marks(core::Registry& registry, journal::Gatherer& recorder) : registry_(registry), recorder_(recorder) {}

  // Throws ProtocolError unless the file can be a mark.
  static void check(const base::Fd& file);
  void add(core::PeerId peer, base::SharedFd mark);

  // Drops the peer, or only dismisses it until its mark says that it has ended.
  void on_hang_up(core::PeerId peer, core::Time now);
  // The same for a peer whose socket the broker does not have. With no mark, it keeps its holds for good.
  void keep_without_socket(core::PeerId peer, core::Time now);

  // Drops the peers whose time to be looked at has come, if they have ended.
  void advance(core::Time now);
  [[nodiscard]] std::optional<core::Time> next_deadline() const;

  void save(journal::Gatherer& recorder) const;
  void restore(core::Restorer& restorer, const journal::Contents& contents);

 private:
  struct Mark {
    base::SharedFd file;
    std::chrono::milliseconds pause{1};  // It doubles with each look.
  };

  void record(journal::Gatherer& recorder, core::PeerId peer) const;

  core::Registry& registry_;
  journal::Gatherer& recorder_;
  std::map<core::PeerId, Mark> marks_;
  std::set<std::pair<core::Time, core::PeerId>> next_looks_;
};

}  // namespace tensorbus::server
