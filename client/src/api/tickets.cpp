#include <tensorbus/bus.h>

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include "base/socket_watch.h"
#include "base/unix_socket.h"
#include "client/src/api/bus_state.h"
#include "client/src/api/ticket_text.h"
#include "client/src/memory/pack.h"
#include "client/src/session/incoming_values.h"

namespace tensorbus {
namespace {

void read_ticket(std::string_view ticket, const detail::Connection& connection, wire::Token& token) {
  const detail::TicketParts parts = detail::parse_ticket(ticket);
  if (parts.broker_id != connection.broker_id()) {
    throw base::error(ErrorCode::not_found,
                      "the ticket is from another broker, or from one that has stopped");
  }
  token.set_high(parts.token.high);
  token.set_low(parts.token.low);
}

std::uint64_t milliseconds_in(std::chrono::nanoseconds duration) {
  return static_cast<std::uint64_t>(std::chrono::ceil<std::chrono::milliseconds>(duration).count());
}

// Returns the storages that the request mentions.
std::vector<detail::SharedStorage> write_issue(const detail::BusState& bus, const ReservedTicket& ticket,
                                               const Value& value, const TicketOptions& options,
                                               wire::Issue& issue) {
  if (options.uses == 0) throw base::invalid("a ticket needs at least one use");
  read_ticket(ticket.text(), *bus.connection, *issue.mutable_token());
  issue.set_uses(options.uses);
  issue.set_pipe(options.pipe);
  issue.set_lasts_while_held(options.lasts_while_held);
  if (const auto ttl = options.ttl.duration()) issue.set_ttl_ms(milliseconds_in(*ttl));
  if (const auto linger = options.linger.duration()) issue.set_linger_ms(milliseconds_in(*linger));
  bus.check_open();
  return detail::pack(bus.memory, value, {.copy = options.copy, .stream = options.stream},
                      *issue.mutable_bundle());
}

// The result is no end of the pipe, and so hides neither an end of file nor a broken pipe.
base::Fd write_watch(int descriptor, wire::WatchPipe& request) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) throw base::system_failure("watch a pipe");
  if (!S_ISSOCK(status.st_mode)) {
    base::Fd path(open(base::path_of(descriptor).c_str(), O_PATH | O_CLOEXEC));
    if (!path) throw base::system_failure("watch a pipe");
    return path;
  }
  base::Fd watch = base::open_socket_watch();
  const auto near = base::look_at_socket(watch, static_cast<std::uint32_t>(status.st_ino));
  const auto far = near && near->peer != 0 ? base::look_at_socket(watch, near->peer) : std::nullopt;
  if (!near || !far || near->has_name || far->has_name)
    throw base::invalid("the broker watches a socket only if it is one of an open pair from socketpair()");
  request.set_socket(near->peer);
  return watch;
}

}  // namespace

ReservedTicket Bus::reserve_ticket() const {
  return ReservedTicket(
      detail::ticket_text({state_->connection->broker_id(), {proto::random_word(), proto::random_word()}}));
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
  const detail::BusLock lock(*state_);
  // The request gets no reply, so look whether the broker has gone. The ticket's receiver may have no way to
  // report that.
  state_->link.read_events();
  state_->memory.note_sent(storages);
  state_->link.send(request, state_->wait(forever));
}

Value Bus::redeem(std::string_view ticket) {
  wire::Request request;
  read_ticket(ticket, *state_->connection, *request.mutable_redeem());
  // A use of a ticket cannot be given back, so first make sure of room for a segment's descriptor.
  if (!base::Fd(eventfd(0, EFD_CLOEXEC))) throw base::system_failure("receive shared memory");
  detail::IncomingValues incoming(state_->memory);
  const detail::BusLock lock(*state_);
  incoming.fetch([&]() REQUIRES(detail::connection_lock) { return state_->link.call(request); });
  return std::move(incoming.decode().at(0));
}

std::uint64_t Bus::watch_pipe(int descriptor) {
  wire::Request request;
  const auto file = std::make_shared<base::Fd>(write_watch(descriptor, *request.mutable_watch_pipe()));
  const detail::BusLock lock(*state_);
  return state_->link.call(request, file).number();
}

bool Bus::cancel(std::string_view ticket) {
  wire::Request request;
  read_ticket(ticket, *state_->connection, *request.mutable_revoke());
  return state_->call(request).number() != 0;
}

}  // namespace tensorbus
