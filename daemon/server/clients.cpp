#include "daemon/server/clients.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>

#include <spdlog/spdlog.h>

#include "base/errors.h"
#include "base/unix_socket.h"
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

}  // namespace

Session& Clients::add(PeerId peer, const base::SharedFd& socket) try {
  Client& client = insert(broker_.sessions.add(peer, socket));
  broker_.events.add(client.session);
  await_input(client);
  return client.session;
} catch (const Error&) {
  broker_.sessions.remove(peer);
  throw;
}

Clients::Client& Clients::insert(Session& session) {
  ready_.add(session.peer(), session.socket());
  try {
    return clients_.try_emplace(session.peer(), io_, session).first->second;
  } catch (const boost::system::system_error& failure) {
    ready_.remove(session.socket());
    throw base::system_failure("watch a client's socket", failure.code().value());
  }
}

void Clients::resume(std::span<const core::Call> waiting) {
  for (auto& [peer, session] : broker_.sessions.all()) {
    insert(session);
    just_read_.push_back(peer);
    broker_.events.flush_now(peer);
  }
  for (const core::Call call : waiting) handle_put_off(call, true);
  for (const PeerId peer : std::vector(just_read_)) {
    Client& client = clients_.at(peer);
    client.session.expelled ? shut_out(client) : handle_frames(client);
  }
}

template <typename Action>
void Clients::await(Client& client, Watch::wait_type event, Action action) {
  client.watch.async_wait(event, [this, action, peer = client.session.peer()](const auto& /*cancelled*/) {
    if (const auto found = clients_.find(peer); found != clients_.end()) action(found->second);
    end_turn_();
  });
}

void Clients::await_input(Client& client) {
  if (client.paused || std::exchange(client.awaits_input, true)) return;
  await(client, Watch::wait_read, [this](Client& ready) {
    ready.awaits_input = false;
    if (!ready.paused) read(ready, bytes_in_a_turn);
  });
}

std::optional<std::size_t> Clients::read(Client& client, std::size_t most_bytes) {
  const std::optional<std::size_t> bytes = sockets_.peek(client.session, most_bytes);
  if (bytes) {
    just_read_.push_back(client.session.peer());
    client.is_shut_out ? skip_frames(client) : handle_frames(client);
  } else {
    drop(client);
  }
  return bytes;
}

void Clients::handle_frames(Client& client) {
  Session& session = client.session;
  broker_.registry.channels().boards().audit(session.peer());
  wire::Request request;
  try {
    while (!client.paused && !session.expelled) {
      const std::optional<Session::Input> frame = session.next_input();
      if (!frame) return;
      if (!request.ParseFromArray(frame->payload.data(), static_cast<int>(frame->payload.size()))) {
        throw ProtocolError("a frame is not a request");
      }
      if (request.id() != 0) {
        session.begin_call(request.id());
        if (session.backlog() > backlog_that_pauses) client.paused = true;
      }
      handle_or_defer(client, request, frame->descriptor, Clock::now());
    }
  } catch (const ProtocolError& violation) {
    expel(client, violation.what());
  }
}

void Clients::handle_or_defer(Client& client, wire::Request& request, const base::SharedFd& descriptor,
                              core::Time since) {
  const core::Call call{client.session.peer(), request.id()};
  if (call.request == 0 || !needs_all_clients_read(broker_, call.peer, request))
    return handle(client, request, descriptor, since);
  client.session.put_off(request, since);
  deferred_.push_back(call);
}

void Clients::handle(Client& client, wire::Request& request, const base::SharedFd& descriptor,
                     core::Time since) {
  const core::Call call{client.session.peer(), request.id()};
  succession_.journal().note_in_hand(call.peer, client.session.begin_handling(request));
  dispatch({broker_, client.session, call, Clock::now(), descriptor}, request);
  client.session.end_handling(request, since);
}

void Clients::handle_put_off(core::Call call, bool may_defer) {
  const auto found = clients_.find(call.peer);
  if (found == clients_.end() || found->second.session.expelled) return;
  Client& client = found->second;
  auto [request, since] = client.session.take_put_off(call.request);
  try {
    may_defer ? handle_or_defer(client, request, nullptr, since) : handle(client, request, nullptr, since);
  } catch (const ProtocolError& violation) {
    expel(client, violation.what());
  }
}

void Clients::read_all_clients() {
  // What has been peeked at would count as unread.
  for (const PeerId peer : just_read_) {
    if (Session* session = broker_.sessions.find(peer)) sockets_.consume(*session);
  }
  // A fork that is read here adds a client, which may have written too.
  for (PeerId done = 0; done < broker_.last_peer;) {
    const PeerId earlier = std::exchange(done, broker_.last_peer);
    std::vector<ReadySet::Ready> ready = ready_.look();
    std::ranges::sort(ready, {}, &ReadySet::Ready::peer);
    for (const auto& [peer, has_hung_up] : ready) {
      if (peer > earlier) read_all_sent(clients_.at(peer), has_hung_up);
    }
  }
  exits_.look();
}

void Clients::read_all_sent(Client& client, bool hung_up) {
  if (client.session.expelled && !client.is_shut_out) flush(client);
  int unread = 0;
  ioctl(client.session.socket(), FIONREAD, &unread);
  while (!client.paused && (unread > 0 || hung_up)) {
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
  for (const core::Call call : calls) handle_put_off(call, false);
}

void Clients::flush(core::Time now) {
  while (const Session* session = broker_.events.take_due(now)) flush(clients_.at(session->peer()));
  // Consuming and waiting again take system calls, which are better made once the replies are on their way.
  for (const PeerId peer : just_read_) {
    const auto reader = clients_.find(peer);
    if (reader == clients_.end()) continue;
    sockets_.consume(reader->second.session);
    await_input(reader->second);
  }
  just_read_.clear();
}

void Clients::flush(Client& client) {
  const PeerId peer = client.session.peer();
  if (client.session.expelled && !client.is_shut_out) return expel(client, "it does not read its replies");
  const WriteStatus status = sockets_.write(client.session);
  if (status == WriteStatus::broken) stop_writing(client);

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
  client.session.expelled = true;
  shut_out(client);
}

// The next broker does all this again if this one dies halfway.
void Clients::shut_out(Client& client) {
  sockets_.write(client.session);
  stop_writing(client);
  shutdown(client.session.socket(), SHUT_WR);
  broker_.registry.dismiss(client.session.peer());
  client.is_shut_out = true;
  client.paused = false;
  skip_frames(client);
  await_input(client);
}

// The client may fork before it learns of its end. Its child then has its tensors, and a socket of which the
// other end lies among these frames.
void Clients::skip_frames(Client& client) {
  const PeerId parent = client.session.peer();
  for (const base::SharedFd& file : client.session.skip_input()) {
    if (!file || !client.session.greeted || !base::is_unix_stream(*file)) continue;
    try {
      const PeerId child = broker_.new_peer();
      broker_.serve_child(child, file);
      broker_.registry.fork(parent, child, broker_.registry.storages().held_by(parent), {});
      expel(clients_.at(child), "its parent's connection had ended");
    } catch (const Error& failure) {
      broker_.warnings.add(WarningKind::lost_fork, failure.what());
    }
  }
}

void Clients::drop(Client& client) {
  const PeerId peer = client.session.peer();
  const core::Time now = Clock::now();
  spdlog::debug("client {} has gone", peer);
  stop_writing(client);
  broker_.events.remove(peer);
  broker_.marks.on_hang_up(peer, now);
  broker_.pipes.look_at_all_soon(now);
  if (!client.session.is_from_fork) exits_.watch(peer, client.session.socket());
  ready_.remove(client.session.socket());
  clients_.erase(peer);
  broker_.sessions.remove(peer);
}

}  // namespace tensorbus::server
