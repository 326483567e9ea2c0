#include <tensorbus/bus.h>

#include <sys/eventfd.h>

#include <charconv>

#include "client/src/arrival.h"
#include "client/src/bus_state.h"
#include "client/src/pack.h"

namespace tensorbus {
namespace {

// A ticket is this prefix, then the broker's id and the token's two words, each as 16 hexadecimal digits.
constexpr std::string_view prefix = "tb1-";
constexpr std::size_t word_digits = 16;

Error not_a_ticket(std::string_view text) {
  constexpr std::size_t most_shown = 80;
  return proto::invalid("{:?} is not a ticket", text.substr(0, most_shown));
}

void read_ticket(std::string_view ticket, std::uint64_t broker_id, wire::Token& token) {
  if (!ticket.starts_with(prefix) || ticket.size() != prefix.size() + 3 * word_digits)
    throw not_a_ticket(ticket);
  const auto word = [&](std::size_t index) {
    const std::string_view digits = ticket.substr(prefix.size() + index * word_digits, word_digits);
    std::uint64_t number = 0;
    if (std::from_chars(digits.begin(), digits.end(), number, 16).ptr != digits.end())
      throw not_a_ticket(ticket);
    return number;
  };
  token.set_high(word(1));
  token.set_low(word(2));
  if (word(0) != broker_id) {
    throw proto::error(ErrorCode::not_found,
                       "the ticket is from another broker, or from one that has stopped");
  }
}

std::uint64_t milliseconds_in(std::chrono::nanoseconds duration) {
  return static_cast<std::uint64_t>(std::chrono::ceil<std::chrono::milliseconds>(duration).count());
}

// Returns the storages that the request mentions.
std::vector<detail::SharedStorage> write_issue(const detail::BusState& bus, const ReservedTicket& ticket,
                                               const Value& value, const TicketOptions& options,
                                               wire::Issue& issue) {
  if (options.uses == 0) throw proto::invalid("a ticket needs at least one use");
  read_ticket(ticket.text(), bus.connection->broker_id(), *issue.mutable_token());
  issue.set_uses(options.uses);
  if (const auto ttl = options.ttl.duration()) issue.set_ttl_ms(milliseconds_in(*ttl));
  if (const auto linger = options.linger.duration()) issue.set_linger_ms(milliseconds_in(*linger));
  bus.check_open();
  return detail::pack(*bus.connection, value, {.copy = options.copy, .stream = options.stream},
                      *issue.mutable_bundle());
}

}  // namespace

ReservedTicket Bus::reserve_ticket() const {
  return ReservedTicket(fmt::format("{}{:016x}{:016x}{:016x}", prefix, state_->connection->broker_id(),
                                    proto::random_word(), proto::random_word()));
}

std::string Bus::ticket(const Value& value, const TicketOptions& options) {
  const ReservedTicket ticket = reserve_ticket();
  wire::Request request;
  state_->call(request, write_issue(*state_, ticket, value, options, *request.mutable_issue()));
  return ticket.text();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the caller must give it up.
void Bus::issue(ReservedTicket ticket, const Value& value, const TicketOptions& options) {
  wire::Request request;
  const auto storages = write_issue(*state_, ticket, value, options, *request.mutable_issue());
  detail::Lock lock = state_->lock_for_call();
  // If the broker has gone, the sender can still report that. A receiver might have no way to.
  state_->connection->catch_up();
  state_->connection->send(lock, request, storages, detail::Wait(forever, state_->closed));
}

Value Bus::redeem(std::string_view ticket) {
  detail::Connection& connection = *state_->connection;
  wire::Request request;
  read_ticket(ticket, connection.broker_id(), *request.mutable_redeem());
  // A use of a ticket cannot be given back, so first make sure of room for a segment's descriptor.
  if (!proto::Fd(eventfd(0, EFD_CLOEXEC))) throw proto::system_failure("receive shared memory");
  detail::Arrival arrival(connection);
  detail::Lock lock = state_->lock_for_call();
  arrival.fetch(lock, [&] { return connection.call(lock, request); });
  lock.unlock();
  return std::move(arrival.values().at(0));
}

bool Bus::cancel(std::string_view ticket) {
  wire::Request request;
  read_ticket(ticket, state_->connection->broker_id(), *request.mutable_revoke());
  return state_->call(request).number() != 0;
}

}  // namespace tensorbus
