#include "daemon/core/tickets.h"

#include "base/errors.h"
#include "daemon/core/by_peer.h"
#include "daemon/core/restorer.h"

namespace tensorbus::core {

void Tickets::issue(PeerId issuer, proto::TicketToken token, SharedBundle bundle, const Terms& terms,
                    Time now) {
  if (terms.uses == 0) throw base::invalid("a ticket needs at least one use");
  if (state_.tickets.contains(token)) throw base::invalid("this ticket exists already");
  const SharedLimit tickets = accounts_.limit(issuer, Resource::tickets);
  const SharedLimit bytes = accounts_.limit(issuer, Resource::kept_bytes);
  if (terms.is_acknowledged ? bytes->is_spent() : bytes->is_ignored()) throw bytes->refusal();
  if (terms.is_acknowledged && tickets->is_spent()) throw tickets->refusal();
  LimitCharge place(tickets, 1);
  LimitCharge memory(bytes, bundle->weight());
  add(token, {std::move(bundle), issuer, terms, std::move(place), std::move(memory),
              terms.ttl ? now + *terms.ttl : Time::max()});
}

void Tickets::add(proto::TicketToken token, Ticket ticket) {
  state_.by_issuer.emplace(ticket.issuer, token);
  if (ticket.deadline != Time::max()) state_.by_deadline.emplace(ticket.deadline, token);
  if (ticket.terms.pipe != 0) state_.by_pipe.emplace(ticket.terms.pipe, token);
  state_.tickets.emplace(token, std::move(ticket));
  record(recorder_, token);
}

void Tickets::redeem(Call call, proto::TicketToken token) {
  const auto found = state_.tickets.find(token);
  const bool is_spent = found == state_.tickets.end();
  const SharedBundle bundle = is_spent ? spent_.revive(token) : found->second.bundle;
  if (!bundle) throw base::error(ErrorCode::not_found, "the ticket is used up, cancelled or expired");
  if (storages_.refuse_unless_taken(call, *bundle)) return;
  storages_.deliver(call, {{&bundle, 1}});
  if (!is_spent) --found->second.terms.uses > 0 ? record(recorder_, token) : end(token);
}

bool Tickets::revoke(proto::TicketToken token) {
  spent_.erase(token);
  return remove(token);
}

void Tickets::end(proto::TicketToken token) {
  const Ticket& ticket = state_.tickets.at(token);
  if (ticket.terms.lasts_while_held) spent_.add(token, *ticket.bundle, ticket.terms.pipe != 0);
  remove(token);
}

bool Tickets::remove(proto::TicketToken token) {
  const auto removed = state_.tickets.extract(token);
  if (removed.empty()) return false;
  state_.by_issuer.erase({removed.mapped().issuer, token});
  state_.by_deadline.erase({removed.mapped().deadline, token});
  state_.by_pipe.erase({removed.mapped().terms.pipe, token});
  record(recorder_, token);
  return true;
}

void Tickets::end_all_in(std::uint64_t pipe) {
  while (!of_peer(state_.by_pipe, pipe).empty()) end(of_peer(state_.by_pipe, pipe).begin()->second);
}

std::vector<std::uint64_t> Tickets::pipes() const {
  std::vector<std::uint64_t> numbers;
  for (auto next = state_.by_pipe.begin(); next != state_.by_pipe.end();
       next = of_peer(state_.by_pipe, next->first).end())
    numbers.push_back(next->first);
  return numbers;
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
  record(recorder_, token);
}

void Tickets::advance(Time now) {
  while (!state_.by_deadline.empty() && state_.by_deadline.begin()->first <= now)
    end(state_.by_deadline.begin()->second);
}

std::optional<Time> Tickets::next_deadline() const {
  if (state_.by_deadline.empty()) return std::nullopt;
  return state_.by_deadline.begin()->first;
}

void Tickets::visit(const BundleVisitor& visitor) const {
  const std::string keeper = "tickets";
  for (const auto& [token, ticket] : state_.tickets) {
    if (!visitor(keeper, *ticket.bundle)) return;
  }
}

void Tickets::record(Recorder& recorder, proto::TicketToken token) const {
  const auto found = state_.tickets.find(token);
  if (found == state_.tickets.end()) return recorder.add(records::Ticket{token});
  // The issuer pays both charges. The deadline has the `ttl` in it, and only issuing asks `is_acknowledged`.
  const auto& [bundle, issuer, terms, place, memory, deadline] = found->second;
  const auto& [uses, ttl, linger, is_acknowledged, pipe, lasts_while_held] = terms;
  recorder.add(records::Ticket{token, uses, recorder.number_of(bundle), issuer,
                               linger ? std::optional<std::uint64_t>(linger->count()) : std::nullopt,
                               deadline, pipe, lasts_while_held});
}

void Tickets::save(Recorder& recorder) const {
  // The last three are indexes of the first.
  const auto& [tickets, by_issuer, by_deadline, by_pipe] = state_;
  for (const auto& [token, ticket] : tickets) record(recorder, token);
  spent_.save(recorder);
}

void Tickets::restore(Restorer& restorer) {
  spent_.restore(restorer);
  constexpr std::uint64_t longest_linger_ms = std::uint64_t{1} << 42;
  for (const auto& [token, saved] : restorer.saved.tickets) {
    const SharedBundle bundle = restorer.bundle_at(saved.bundle);
    check_record(
        saved.linger_ms.value_or(0) < longest_linger_ms && saved.pipe <= restorer.saved.counters.last_pipe,
        "ticket");
    Terms terms{.uses = saved.uses,
                .ttl = std::nullopt,
                .linger = std::nullopt,
                .pipe = saved.pipe,
                .lasts_while_held = saved.lasts_while_held};
    if (saved.linger_ms) terms.linger = std::chrono::milliseconds(*saved.linger_ms);
    add(token, {bundle,
                saved.issuer,
                terms,
                {restorer.limit_of(saved.issuer, Resource::tickets), 1},
                {restorer.limit_of(saved.issuer, Resource::kept_bytes), bundle->weight()},
                saved.deadline});
  }
}

}  // namespace tensorbus::core
