#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "daemon/core/spent_tickets.h"

namespace tensorbus::core {

// Values that anyone who knows their token can take, for a number of times or for a while.
class Tickets {
 public:
  // A duration that is absent has no end.
  struct Terms {
    std::uint64_t uses = 1;
    std::optional<std::chrono::milliseconds> ttl;
    std::optional<std::chrono::milliseconds> linger;  // After the issuer has gone.
    // If not, a refusal ends the connection, so the issuer may pass its limits for a while.
    bool is_acknowledged = true;
    std::uint64_t pipe = 0;         // The one that alone carries the token, if the broker watches that.
    bool lasts_while_held = false;  // Unless it is revoked, it ends among the SpentTickets.
  };

  Tickets(Storages& storages, Accounts& accounts, Recorder& recorder)
      : storages_(storages), accounts_(accounts), recorder_(recorder), spent_(storages, recorder) {}

  void issue(PeerId issuer, proto::TicketToken token, SharedBundle bundle, const Terms& terms, Time now);
  void redeem(Call call, proto::TicketToken token);
  // False if there is no such ticket.
  bool revoke(proto::TicketToken token);
  void end_all_in(std::uint64_t pipe);
  void forget(PeerId issuer, Time now);

  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  [[nodiscard]] bool contains(proto::TicketToken token) const { return state_.tickets.contains(token); }
  // The pipes that carry any.
  [[nodiscard]] std::vector<std::uint64_t> pipes() const;
  [[nodiscard]] bool has_any_in_pipes() const { return !state_.by_pipe.empty(); }
  [[nodiscard]] std::size_t count() const { return state_.tickets.size(); }
  void visit(const BundleVisitor& visitor) const;

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  struct Ticket {
    SharedBundle bundle;
    PeerId issuer;
    Terms terms;
    LimitCharge place;
    LimitCharge memory;
    Time deadline = Time::max();
  };

  void add(proto::TicketToken token, Ticket ticket);
  void end(proto::TicketToken token);
  bool remove(proto::TicketToken token);
  void expire_by(proto::TicketToken token, Time deadline);
  void record(Recorder& recorder, proto::TicketToken token) const;

  struct State {
    std::map<proto::TicketToken, Ticket> tickets;
    std::set<std::pair<PeerId, proto::TicketToken>> by_issuer;
    std::set<std::pair<Time, proto::TicketToken>> by_deadline;
    std::set<std::pair<std::uint64_t, proto::TicketToken>> by_pipe;
  };

  Storages& storages_;
  Accounts& accounts_;
  Recorder& recorder_;
  SpentTickets spent_;
  State state_;
};

}  // namespace tensorbus::core
