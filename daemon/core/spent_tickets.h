#pragma once

#include <map>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// Tickets that have ended, and still redeem while something else holds all their storages. They hold nothing.
//
// The oldest make way for new ones. Those that went through a pipe are seldom wanted again, so they have a
// small room of their own, and a busy queue crowds out no other ticket.
class SpentTickets {
 public:
  SpentTickets(const Storages& storages, Recorder& recorder) : storages_(storages), recorder_(recorder) {}

  void add(proto::TicketToken token, const Bundle& bundle, bool was_in_a_pipe);
  // Null if there is no such ticket, or if one of its storages has gone.
  [[nodiscard]] SharedBundle revive(proto::TicketToken token) const;
  void erase(proto::TicketToken token);

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  struct Room {
    std::map<std::uint64_t, proto::TicketToken> by_order{};
    std::uint64_t bytes = 0;
    std::uint64_t bytes_after_sweep = 0;
  };

  Room& room_of(bool was_in_a_pipe) { return was_in_a_pipe ? state_.from_pipes : state_.others; }
  void insert(records::SpentTicket ticket);
  [[nodiscard]] std::optional<std::vector<Hold>> holds_for(const records::SpentTicket& ticket) const;
  // Drops those that can never redeem again.
  void sweep(Room& room);

  struct State {
    std::map<proto::TicketToken, records::SpentTicket> tickets;
    Room from_pipes;
    Room others;
  };

  const Storages& storages_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
