#include "daemon/core/spent_tickets.h"

#include "daemon/core/restorer.h"
#include "proto/tables.h"

namespace tensorbus::core {
namespace {

constexpr std::uint64_t room_for_piped_tickets = 1 << 20;
constexpr std::uint64_t room_for_other_tickets = 64 << 20;

std::uint64_t weight_of(const records::SpentTicket& ticket) {
  return 256 + ticket.storages.size() + ticket.nodes.size();
}

}  // namespace

void SpentTickets::add(proto::TicketToken token, const Bundle& bundle, bool was_in_a_pipe) {
  erase(token);
  Room& room = room_of(was_in_a_pipe);
  if (room.bytes > 2 * room.bytes_after_sweep + room_for_piped_tickets) sweep(room);
  while (room.bytes >= (was_in_a_pipe ? room_for_piped_tickets : room_for_other_tickets))
    erase(room.by_order.begin()->second);
  const std::uint64_t order = room.by_order.empty() ? 1 : room.by_order.rbegin()->first + 1;
  insert({token, order, was_in_a_pipe, bundle.storages, bundle.nodes});
}

void SpentTickets::insert(records::SpentTicket ticket) {
  Room& room = room_of(ticket.was_in_a_pipe);
  check_record(room.by_order.emplace(ticket.order, ticket.token).second, "ticket");
  room.bytes += weight_of(ticket);
  recorder_.add(ticket);
  const proto::TicketToken token = ticket.token;
  state_.tickets.emplace(token, std::move(ticket));
}

SharedBundle SpentTickets::revive(proto::TicketToken token) const {
  const auto found = state_.tickets.find(token);
  if (found == state_.tickets.end()) return nullptr;
  std::optional<std::vector<Hold>> holds = holds_for(found->second);
  if (!holds) return nullptr;
  return std::make_shared<Bundle>(Bundle{*std::move(holds), found->second.storages, found->second.nodes, {}});
}

std::optional<std::vector<Hold>> SpentTickets::holds_for(const records::SpentTicket& ticket) const {
  std::vector<Hold> holds;
  for (const proto::StorageSpec& spec : proto::read_storages(ticket.storages)) {
    const Hold& storage = holds.emplace_back(storages_.find(spec.id));
    if (!storage || !storage->spec().is_same_storage(spec)) return std::nullopt;
  }
  return holds;
}

void SpentTickets::erase(proto::TicketToken token) {
  const auto removed = state_.tickets.extract(token);
  if (removed.empty()) return;
  Room& room = room_of(removed.mapped().was_in_a_pipe);
  room.by_order.erase(removed.mapped().order);
  room.bytes -= weight_of(removed.mapped());
  recorder_.add(records::SpentTicket{token});
}

void SpentTickets::sweep(Room& room) {
  for (auto next = room.by_order.begin(); next != room.by_order.end();) {
    const proto::TicketToken token = next++->second;
    if (!holds_for(state_.tickets.at(token))) erase(token);
  }
  room.bytes_after_sweep = room.bytes;
}

void SpentTickets::save(Recorder& recorder) const {
  // The rooms are indexes of the tickets.
  const auto& [tickets, from_pipes, others] = state_;
  for (const auto& [token, ticket] : tickets) recorder.add(ticket);
}

void SpentTickets::restore(Restorer& restorer) {
  for (const auto& [token, saved] : restorer.saved.spent_tickets) {
    proto::read_storages(saved.storages);  // It throws if they are malformed.
    insert(saved);
  }
}

}  // namespace tensorbus::core
