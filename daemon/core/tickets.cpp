#include "daemon/core/tickets.h"

#include "base/errors.h"
#include "daemon/core/by_peer.h"

namespace tensorbus::core {

void Tickets::issue(PeerId issuer, proto::TicketToken token, SharedBundle bundle, const Terms& terms,
                    Time now) {
  if (terms.uses == 0) throw base::invalid("a ticket needs at least one use");
  if (tickets_.contains(token)) throw base::invalid("this ticket exists already");
  const SharedLimit tickets = accounts_.limit(issuer, Resource::tickets);
  const SharedLimit bytes = accounts_.limit(issuer, Resource::kept_bytes);
  if (terms.is_acknowledged ? bytes->is_spent() : bytes->is_overdrawn()) throw bytes->refusal();
  if (terms.is_acknowledged && tickets->is_spent()) throw tickets->refusal();
  LimitCharge place(tickets, 1);
  LimitCharge memory(bytes, bundle->weight());
  tickets_.emplace(token, Ticket{std::move(bundle), issuer, terms, std::move(place), std::move(memory)});
  by_issuer_.emplace(issuer, token);
  if (terms.ttl) expire_by(token, now + *terms.ttl);
}

void Tickets::redeem(Call call, proto::TicketToken token) {
  const auto found = tickets_.find(token);
  if (found == tickets_.end()) {
    throw base::error(ErrorCode::not_found, "the ticket is used up, cancelled or expired");
  }
  Ticket& ticket = found->second;
  if (storages_.refuse_unless_taken(call, *ticket.bundle)) return;
  storages_.deliver(call, {{&ticket.bundle, 1}});
  if (--ticket.terms.uses == 0) revoke(token);
}

bool Tickets::revoke(proto::TicketToken token) {
  const auto removed = tickets_.extract(token);
  if (removed.empty()) return false;
  by_issuer_.erase({removed.mapped().issuer, token});
  by_deadline_.erase({removed.mapped().deadline, token});
  return true;
}

void Tickets::forget(PeerId issuer, Time now) {
  for (const auto& [peer, token] : of_peer(by_issuer_, issuer)) {
    if (const auto linger = tickets_.at(token).terms.linger) expire_by(token, now + *linger);
  }
}

void Tickets::expire_by(proto::TicketToken token, Time deadline) {
  Time& current = tickets_.at(token).deadline;
  by_deadline_.erase({current, token});
  current = std::min(current, deadline);
  by_deadline_.emplace(current, token);
}

void Tickets::advance(Time now) {
  while (!by_deadline_.empty() && by_deadline_.begin()->first <= now) revoke(by_deadline_.begin()->second);
}

std::optional<Time> Tickets::next_deadline() const {
  if (by_deadline_.empty()) return std::nullopt;
  return by_deadline_.begin()->first;
}

void Tickets::visit(const BundleVisitor& visitor) const {
  const std::string keeper = "tickets";
  for (const auto& [token, ticket] : tickets_) visitor(keeper, *ticket.bundle);
}

}  // namespace tensorbus::core
