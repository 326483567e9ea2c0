#pragma once

#include "daemon/core/boards.h"
#include "daemon/core/peers.h"
#include "daemon/core/routes.h"

namespace tensorbus::core {

// Sees to it that each call of a service ends once, and that one which nobody waits for holds nothing.
//
// A request waits in its service's queue as in a channel, and its answers go to its caller's inbox. Nobody
// waits for room in an inbox. Either may have a board, so whatever looks for a call recalls those first.
class Services {
 public:
  // A stream fails once its caller's backlog has so many bytes.
  Services(std::uint64_t most_backlog_bytes, Routes& routes, Boards& boards, const Peers& peers)
      : most_backlog_bytes_(most_backlog_bytes), routes_(routes), boards_(boards), peers_(peers) {}

  [[nodiscard]] std::uint64_t most_backlog_bytes() const { return most_backlog_bytes_; }

  // Throws ProtocolError.
  void answer(const Handle& worker, const SharedBundle& bundle);
  // Ends the caller's calls whose numbers lie in this range, and drops what has come for them.
  void withdraw(const Handle& caller, std::uint64_t first, std::uint64_t last);
  // Of the requests that a worker gives back, those that are still wanted.
  static std::vector<SharedBundle> take_back(const Handle& worker, std::span<const SharedBundle> requests);
  // For a worker that closes its last handle, whose requests on the board have all been retired.
  void lose_worker(Route& service, PeerId worker);
  // For a request or an answer that cannot be kept.
  void refuse_value(const Handle& sender, std::string_view metadata, const std::string& why);
  // For a service that has been deleted: one request that comes too late, and all its calls.
  void refuse(Route& service, proto::CallKey call);
  void refuse_all(Route& service);

 private:
  // Null unless it is open.
  [[nodiscard]] Route* inbox_of(const Route& service, proto::CallKey call) const;
  void recall_inbox(const Route& service, proto::CallKey call);
  void fail(Route& service, proto::CallKey call, proto::Envelope::Kind kind, const std::string& why);

  std::uint64_t most_backlog_bytes_;
  Routes& routes_;
  Boards& boards_;
  const Peers& peers_;
};

}  // namespace tensorbus::core
