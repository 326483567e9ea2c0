#include "daemon/server/clients.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <spdlog/spdlog.h>

#include "base/errors.h"
#include "proto/bundle.h"
#include "proto/failure.h"
#include "proto/protocol_error.h"

namespace tensorbus::server {
namespace {

using Clock = std::chrono::steady_clock;
using core::PeerId;
using proto::ProtocolError;
using WriteStatus = proto::FrameWriter::Status;
using namespace std::chrono_literals;

// What one client's requests can put ahead of another's.
constexpr std::size_t bytes_in_a_turn = 2 << 10;
// Past this much unread output, a client's next call is its last until it reads.
constexpr std::size_t backlog_that_pauses = std::size_t{8} << 20;
// Only calls that were already waiting can take it this far.
constexpr std::size_t backlog_that_expels = std::size_t{1} << 30;

}  // namespace

Session& Clients::add(PeerId peer, const base::SharedFd& socket) {
  journal_.keep_socket(peer, *socket);
  try {
    Client& client = insert(Session(peer, socket));
    await_input(client);
    return client.session;
  } catch (const boost::system::system_error& failure) {
    journal_.peer_gone(peer);
    throw base::system_failure("watch a client's socket", failure.code().value());
  }
}

Clients::Client& Clients::insert(Session&& session) {
  const PeerId peer = session.peer();
  Client& client = clients_.try_emplace(peer, io_, std::move(session)).first->second;
  broker_.events.add(client.session);
  return client;
}

void Clients::resume(Session session) {
  Client& client = insert(std::move(session));
  client.session.expelled ? await_hang_up(client) : await_input(client);
  broker_.events.flush_now(client.session.peer());
}

void Clients::resume(PeerId peer, wire::Request request) {
  Client& client = clients_.at(peer);
  try {
    if (!client.session.expelled) handle_or_defer(client, request, nullptr);
  } catch (const ProtocolError& violation) {
    expel(client, violation.what());
  }
}

void Clients::handle_unread() {
  for (auto& [peer, client] : clients_) handle_frames(client);
}

std::vector<Session*> Clients::sessions() {
  std::vector<Session*> sessions;
  sessions.reserve(clients_.size());
  for (auto& [peer, client] : clients_) sessions.push_back(&client.session);
  return sessions;
}

template <typename Action>
void Clients::await(Client& client, Watch::wait_type event, Action action) {
  client.watch.async_wait(event, [this, action, peer = client.session.peer()](const auto& /*cancelled*/) {
    if (const auto found = clients_.find(peer); found != clients_.end()) action(found->second);
    hooks_.end_turn();
  });
}

void Clients::await_input(Client& client) {
  if (!client.is_read() || std::exchange(client.awaits_input, true)) return;
  await(client, Watch::wait_read, [this](Client& ready) {
    ready.awaits_input = false;
    if (ready.is_read() && read(ready, bytes_in_a_turn)) just_read_ = ready.session.peer();
  });
}

void Clients::await_hang_up(Client& client) {
  await(client, Watch::wait_error, [this](Client& gone) { drop(gone); });
}

std::optional<std::size_t> Clients::read(Client& client, std::size_t most_bytes) {
  const std::optional<std::size_t> bytes = client.session.reader().fill(client.session.socket(), most_bytes);
  if (bytes) {
    handle_frames(client);
  } else {
    drop(client);
  }
  return bytes;
}

void Clients::handle_frames(Client& client) {
  Session& session = client.session;
  wire::Request request;
  try {
    while (client.is_read()) {
      std::optional<proto::Frame> frame = session.reader().next();
      if (!frame) return;
      const base::SharedFd descriptor = reclaimer_.adopt(std::move(frame->descriptor));
      if (!request.ParseFromArray(frame->payload.data(), static_cast<int>(frame->payload.size()))) {
        throw ProtocolError("a frame is not a request");
      }
      if (request.id() != 0) {
        session.begin_call(request.id());
        if (session.backlog() > backlog_that_pauses) client.paused = true;
      }
      handle_or_defer(client, request, descriptor);
    }
  } catch (const ProtocolError& violation) {
    expel(client, violation.what());
  }
}

void Clients::handle_or_defer(Client& client, wire::Request& request, const base::SharedFd& descriptor) {
  const core::Call call{client.session.peer(), request.id()};
  if (call.request == 0 || !needs_all_clients_read(broker_, call.peer, request))
    return handle(client, request, descriptor);
  client.session.put_off(request, Clock::now());
  deferred_.push_back(call);
}

void Clients::handle(Client& client, wire::Request& request, const base::SharedFd& descriptor) {
  const core::Call call{client.session.peer(), request.id()};
  const core::Time now = Clock::now();
  client.session.begin_handling(request);
  dispatch({broker_, client.session, call, now, descriptor, proto::read_id(request.token())}, request);
  client.session.end_handling(request, now);
}

void Clients::read_all_clients() {
  hooks_.accept_rejoiners();
  // A fork that is read here adds a client, which may have written too.
  for (PeerId done = 0; clients_.upper_bound(done) != clients_.end();) {
    std::vector<pollfd> sockets;
    std::vector<Client*> polled;
    for (auto next = clients_.upper_bound(done); next != clients_.end(); ++next) {
      sockets.push_back({next->second.session.socket(), POLLIN, 0});
      polled.push_back(&next->second);
    }
    done = clients_.rbegin()->first;
    TEMP_FAILURE_RETRY(poll(sockets.data(), sockets.size(), 0));
    for (std::size_t at = 0; at < sockets.size(); ++at) {
      if (sockets[at].revents != 0) read_all_sent(*polled[at], (sockets[at].revents & POLLHUP) != 0);
    }
  }
  exits_.look();
}

void Clients::read_all_sent(Client& client, bool hung_up) {
  if (hung_up && client.session.expelled) return drop(client);
  int unread = 0;
  ioctl(client.session.socket(), FIONREAD, &unread);
  while (client.is_read() && (unread > 0 || hung_up)) {
    const std::optional<std::size_t> bytes = read(client, SIZE_MAX);
    if (!bytes || *bytes == 0) return;
    unread -= static_cast<int>(*bytes);
  }
}

// Sends are not acknowledged. So A may send a value and tell B, whose try_recv reaches the broker while A's
// send still lies unread. Such a call is put off until all clients have been read, in a pass that began after
// it came. A call that comes during the pass waits for the next one, since this one may have passed A
// already.
void Clients::answer_deferred() {
  if (deferred_.empty()) return;
  const std::vector<core::Call> calls = std::exchange(deferred_, {});
  read_all_clients();
  for (const core::Call& call : calls) {
    const auto found = clients_.find(call.peer);
    if (found == clients_.end() || found->second.session.expelled) continue;
    wire::Request request = found->second.session.take_put_off(call.request);
    try {
      handle(found->second, request, nullptr);
    } catch (const ProtocolError& violation) {
      expel(found->second, violation.what());
    }
  }
}

void Clients::flush(core::Time now) {
  while (const Session* session = broker_.events.take_due(now)) flush(clients_.at(session->peer()));
  // Waiting again takes a system call, which is better made once the replies are on their way.
  if (const auto reader = clients_.find(std::exchange(just_read_, 0)); reader != clients_.end())
    await_input(reader->second);
}

void Clients::flush(Client& client) {
  const PeerId peer = client.session.peer();
  const WriteStatus status = client.session.flush();
  if (status == WriteStatus::broken) stop_writing(client);
  if (client.session.backlog() > backlog_that_expels) return expel(client, "it does not read its replies");

  if (status == WriteStatus::postponed) {
    broker_.events.flush_within(peer, client.retry_delay);
    client.retry_delay = std::min(2 * client.retry_delay, 100ms);
  }
  if (status == WriteStatus::done) client.retry_delay = 1ms;
  if (status == WriteStatus::socket_full && !std::exchange(client.awaits_room, true)) {
    await(client, Watch::wait_write, [this, peer](Client& ready) {
      ready.awaits_room = false;
      broker_.events.flush_now(peer);
    });
  }
  if (client.paused && client.session.backlog() == 0) {
    client.paused = false;
    handle_frames(client);
    await_input(client);
  }
}

// What the client can no longer be sent goes to the next receiver.
void Clients::stop_writing(Client& client) {
  client.session.stop_writing();
  while (const auto batch = client.session.take_undelivered()) {
    broker_.registry.channels().give_back({client.session.peer(), batch->source}, batch->bundles);
  }
}

void Clients::expel(Client& client, std::string_view reason) {
  broker_.warnings.add(WarningKind::expelled,
                       fmt::format("ended the connection of client {}: {}", client.session.peer(), reason));
  wire::Event event;
  proto::write_failure(*event.mutable_farewell(),
                       base::error(ErrorCode::broker_lost, "the broker ended this connection: {}", reason));
  client.session.send(event);
  client.session.flush();
  stop_writing(client);
  shutdown(client.session.socket(), SHUT_WR);
  broker_.registry.dismiss(client.session.peer());
  client.session.expelled = true;
  await_hang_up(client);
}

void Clients::drop(Client& client) {
  const PeerId peer = client.session.peer();
  spdlog::debug("client {} has gone", peer);
  stop_writing(client);
  broker_.events.remove(peer);
  broker_.registry.drop(peer, Clock::now());
  if (!client.session.is_from_fork) exits_.watch(peer, client.session.socket());
  journal_.peer_gone(peer);
  reclaimer_.destroy(std::make_shared<proto::FrameReader>(std::move(client.session.reader())));
  clients_.erase(peer);
}

}  // namespace tensorbus::server
