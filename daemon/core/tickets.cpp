#include "daemon/core/tickets.h"

#include "base/errors.h"
#include "daemon/core/by_peer.h"
#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"
#include "proto/bundle.h"

namespace tensorbus::core {

void Tickets::issue(PeerId issuer, proto::TicketToken token, SharedBundle bundle, const Terms& terms,
                    Time now) {
  if (terms.uses == 0) throw base::invalid("a ticket needs at least one use");
  if (state_.tickets.contains(token)) throw base::invalid("this ticket exists already");
  const SharedLimit tickets = accounts_.limit(issuer, Resource::tickets);
  const SharedLimit bytes = accounts_.limit(issuer, Resource::kept_bytes);
  if (terms.is_acknowledged ? bytes->is_spent() : bytes->is_overdrawn()) throw bytes->refusal();
  if (terms.is_acknowledged && tickets->is_spent()) throw tickets->refusal();
  LimitCharge place(tickets, 1);
  LimitCharge memory(bytes, bundle->weight());
  state_.tickets.emplace(token,
                         Ticket{std::move(bundle), issuer, terms, std::move(place), std::move(memory)});
  state_.by_issuer.emplace(issuer, token);
  if (terms.ttl) expire_by(token, now + *terms.ttl);
}

void Tickets::redeem(Call call, proto::TicketToken token) {
  const auto found = state_.tickets.find(token);
  if (found == state_.tickets.end()) {
    throw base::error(ErrorCode::not_found, "the ticket is used up, cancelled or expired");
  }
  Ticket& ticket = found->second;
  if (storages_.refuse_unless_taken(call, *ticket.bundle)) return;
  storages_.deliver(call, {{&ticket.bundle, 1}});
  if (--ticket.terms.uses == 0) revoke(token);
}

bool Tickets::revoke(proto::TicketToken token) {
  const auto removed = state_.tickets.extract(token);
  if (removed.empty()) return false;
  state_.by_issuer.erase({removed.mapped().issuer, token});
  state_.by_deadline.erase({removed.mapped().deadline, token});
  return true;
}

void Tickets::forget(PeerId issuer, Time now) {
  for (const auto& [peer, token] : of_peer(state_.by_issuer, issuer)) {
    if (const auto linger = state_.tickets.at(token).terms.linger) expire_by(token, now + *linger);
  }
}

void Tickets::expire_by(proto::TicketToken token, Time deadline) {
  Time& current = state_.tickets.at(token).deadline;
  state_.by_deadline.erase({current, token});
  current = std::min(current, deadline);
  state_.by_deadline.emplace(current, token);
}

void Tickets::advance(Time now) {
  while (!state_.by_deadline.empty() && state_.by_deadline.begin()->first <= now)
    revoke(state_.by_deadline.begin()->second);
}

std::optional<Time> Tickets::next_deadline() const {
  if (state_.by_deadline.empty()) return std::nullopt;
  return state_.by_deadline.begin()->first;
}

void Tickets::visit(const BundleVisitor& visitor) const {
  const std::string keeper = "tickets";
  for (const auto& [token, ticket] : state_.tickets) visitor(keeper, *ticket.bundle);
}

void Tickets::save(Saver& saver) const {
  if (!saver.is_upgrade()) return;
  // The last two are indexes of the first.
  const auto& [tickets, by_issuer, by_deadline] = state_;
  for (const auto& [token, ticket] : tickets) {
    // The issuer pays both charges. The deadline has the `ttl` in it, and only issuing asks
    // `is_acknowledged`.
    const auto& [bundle, issuer, terms, place, memory, deadline] = ticket;
    const auto& [uses, ttl, linger, is_acknowledged] = terms;
    journal::Record record;
    journal::Ticket& saved = *record.mutable_ticket();
    proto::write_id(*saved.mutable_token(), token);
    saved.set_bundle(saver.number_of(bundle));
    saved.set_issuer(issuer);
    saved.set_uses(uses);
    if (linger) saved.set_linger_ms(static_cast<std::uint64_t>(linger->count()));
    if (deadline != Time::max()) saved.set_deadline_ns(nanoseconds_of(deadline));
    saver.write(record);
  }
}

void Tickets::restore(Restorer& restorer) {
  constexpr std::uint64_t longest_linger_ms = std::uint64_t{1} << 42;
  for (const journal::Record& record : restorer.handed_over(journal::Record::kTicket)) {
    const journal::Ticket& saved = record.ticket();
    const proto::TicketToken token = proto::read_id(saved.token());
    const SharedBundle& bundle = restorer.bundle_at(saved.bundle());
    check_record(!contains(token) && saved.linger_ms() < longest_linger_ms, "ticket");
    Terms terms{.uses = saved.uses(), .ttl = std::nullopt, .linger = std::nullopt};
    if (saved.has_linger_ms()) terms.linger = std::chrono::milliseconds(saved.linger_ms());
    state_.tickets.emplace(
        token, Ticket{bundle,
                      saved.issuer(),
                      terms,
                      {restorer.limit_of(saved.issuer(), Resource::tickets), 1},
                      {restorer.limit_of(saved.issuer(), Resource::kept_bytes), bundle->weight()}});
    state_.by_issuer.emplace(saved.issuer(), token);
    if (saved.has_deadline_ns()) expire_by(token, Time(std::chrono::nanoseconds(saved.deadline_ns())));
  }
}

}  // namespace tensorbus::core
