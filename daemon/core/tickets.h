#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <set>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// Values that anyone who knows their token can take, for a number of times or for a while.
class Tickets {
 public:
  // A duration that is absent has no end.
  struct Terms {
    std::uint64_t uses = 1;
    std::optional<std::chrono::milliseconds> ttl;
    std::optional<std::chrono::milliseconds> linger;  // After the issuer has gone.
    bool is_acknowledged =
        true;  // If not, a refusal ends the connection, so the issuer may pass its limits for a while.
  };

  Tickets(Storages& storages, Accounts& accounts) : storages_(storages), accounts_(accounts) {}

  void issue(PeerId issuer, proto::TicketToken token, SharedBundle bundle, const Terms& terms, Time now);
  void redeem(Call call, proto::TicketToken token);
  // False if there is no such ticket.
  bool revoke(proto::TicketToken token);
  void forget(PeerId issuer, Time now);

  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  [[nodiscard]] bool contains(proto::TicketToken token) const { return tickets_.contains(token); }
  [[nodiscard]] std::size_t count() const { return tickets_.size(); }
  void visit(const BundleVisitor& visitor) const;

 private:
  friend class journal::Saver;
  friend class journal::Restorer;

  struct Ticket {
    SharedBundle bundle;
    PeerId issuer;
    Terms terms;
    LimitCharge place;
    LimitCharge memory;
    Time deadline = Time::max();
  };

  void expire_by(proto::TicketToken token, Time deadline);

  Storages& storages_;
  Accounts& accounts_;
  std::map<proto::TicketToken, Ticket> tickets_;
  std::set<std::pair<PeerId, proto::TicketToken>> by_issuer_;
  std::set<std::pair<Time, proto::TicketToken>> by_deadline_;
};

}  // namespace tensorbus::core
