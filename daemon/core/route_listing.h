#pragma once

#include <vector>

#include "daemon/core/boards.h"
#include "daemon/core/routes.h"

namespace tensorbus::core {

// Routes as an operator sees them. It leaves out inboxes and what has been deleted. The boards should have
// been audited.
class RouteListing {
 public:
  struct Summary {
    const Route* route;
    std::uint64_t depth;  // This and the capacity are those of a topic's deepest queue.
    std::uint64_t capacity;
    std::uint64_t sent;
  };
  struct Member {
    PeerId peer;
    RouteRole role;
    std::uint64_t in_hand;  // Its leases, or the requests that it has.
    bool waits_for_room;
    bool blocks;  // Its queue is full, and it is one of those that take from that.
  };

  RouteListing(const Routes& routes, const Boards& boards) : routes_(routes), boards_(boards) {}

  [[nodiscard]] std::vector<Summary> summaries() const;
  [[nodiscard]] std::vector<Member> members_of(const Route& route) const;
  // Of the storages that its queues and leases keep, each counted once.
  [[nodiscard]] std::uint64_t bytes_of(const Route& route) const;
  // It has the inboxes too.
  void visit(const BundleVisitor& visitor) const;

 private:
  [[nodiscard]] std::uint64_t depth_of(const Queue& queue) const;
  // Until the visitor returns false.
  void visit(const Route& route, const std::function<bool(const Bundle&)>& visitor) const;

  const Routes& routes_;
  const Boards& boards_;
};

}  // namespace tensorbus::core
