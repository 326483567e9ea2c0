#include "daemon/server/server.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <csignal>
#include <map>

#include <spdlog/spdlog.h>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "daemon/server/handlers.h"
#include "proto/errors.h"
#include "proto/failure.h"

namespace tensorbus::server {
namespace {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;
using core::PeerId;
using proto::ProtocolError;
using WriteStatus = proto::FrameWriter::Status;
using namespace std::chrono_literals;

// Past this much unread output, a client's next call is its last until it reads.
constexpr std::size_t backlog_that_pauses = std::size_t{8} << 20;
// Only calls that were already waiting can take it this far.
constexpr std::size_t backlog_that_expels = std::size_t{1} << 30;

// Lets Asio wait on a descriptor that something else owns.
class Watch : public asio::posix::stream_descriptor {
 public:
  using asio::posix::stream_descriptor::stream_descriptor;
  ~Watch() { release(); }
};

struct Client {
  enum class State : std::uint8_t {
    reading,
    paused,    // Until its backlog has gone.
    expelled,  // It broke the protocol. It keeps its holds until it hangs up, so its tensors stay whole.
  };

  Client(asio::io_context& io, PeerId peer, proto::SharedFd socket)
      : session(peer, std::move(socket)), watch(io, session.socket()) {}

  Session session;
  Watch watch;
  State state = State::reading;
  bool awaits_input = false;
  bool awaits_room = false;
  std::chrono::milliseconds retry_delay = 1ms;
};

class Server {
 public:
  Server(Listener& listener, const Options& options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { mailroom_.shut_down(); }

  void run() {
    end_turn();
    io_.run();
  }

 private:
  void await_client();
  Client& add_client(const proto::SharedFd& socket);
  // Runs `action` and ends the turn, unless the client has gone by then.
  template <typename Action>
  void await(Client& client, Watch::wait_type event, Action action);
  void await_input(Client& client);

  // Returns the bytes read, or nothing if the client has gone.
  std::optional<std::size_t> read(Client& client);
  void handle_frames(Client& client);
  void handle(Client& client, wire::Request& request, const proto::SharedFd& descriptor);
  void catch_up();
  void read_all_sent(Client& client, bool hung_up);
  void answer_deferred();

  void flush(Client& client);
  void stop_writing(Client& client);
  void expel(Client& client, std::string_view reason);
  void drop(Client& client);

  void end_turn();
  void wake_by(std::optional<core::Time> deadline);

  Listener& listener_;
  Options options_;
  asio::io_context io_{1};
  asio::signal_set signals_{io_, SIGTERM, SIGINT};
  asio::steady_timer timer_{io_, core::Time::max()};
  Watch door_;
  Reclaimer reclaimer_;
  Mailroom mailroom_{reclaimer_};
  core::Registry registry_;
  Broker broker_;
  std::map<PeerId, Client> clients_;
  PeerId last_peer_ = 0;
  PeerId just_read_ = 0;
  // Calls that wait for catch_up().
  std::vector<std::pair<PeerId, wire::Request>> deferred_;
  std::optional<core::Time> idle_deadline_;
};

Server::Server(Listener& listener, const Options& options)
    : listener_(listener),
      options_(options),
      door_(io_, listener.descriptor()),
      registry_(options.quota, mailroom_),
      broker_{registry_, mailroom_, proto::random_word(), [this](const proto::SharedFd& socket) {
                Session& child = add_client(socket).session;
                child.greeted = true;
                return child.peer();
              }} {
  signals_.async_wait([this](const boost::system::error_code& /*never*/, int /*signal*/) { io_.stop(); });
  await_client();
}

void Server::await_client() {
  door_.async_wait(Watch::wait_read, [this](const boost::system::error_code& /*never*/) {
    if (proto::Fd socket = listener_.accept()) add_client(reclaimer_.adopt(std::move(socket)));
    await_client();
    end_turn();
  });
}

Client& Server::add_client(const proto::SharedFd& socket) {
  const PeerId peer = ++last_peer_;
  Client& client = clients_.try_emplace(peer, io_, peer, socket).first->second;
  mailroom_.add(client.session);
  idle_deadline_.reset();
  await_input(client);
  return client;
}

template <typename Action>
void Server::await(Client& client, Watch::wait_type event, Action action) {
  client.watch.async_wait(event, [this, action, peer = client.session.peer()](const auto& /*cancelled*/) {
    if (const auto found = clients_.find(peer); found != clients_.end()) action(found->second);
    end_turn();
  });
}

void Server::await_input(Client& client) {
  if (client.state != Client::State::reading || std::exchange(client.awaits_input, true)) return;
  await(client, Watch::wait_read, [this](Client& ready) {
    ready.awaits_input = false;
    if (ready.state == Client::State::reading && read(ready)) just_read_ = ready.session.peer();
  });
}

std::optional<std::size_t> Server::read(Client& client) {
  const std::optional<std::size_t> bytes = client.session.reader().fill(client.session.socket());
  if (bytes) {
    handle_frames(client);
  } else {
    drop(client);
  }
  return bytes;
}

void Server::handle_frames(Client& client) {
  Session& session = client.session;
  wire::Request request;
  try {
    while (client.state == Client::State::reading) {
      std::optional<proto::Frame> frame = session.reader().next();
      if (!frame) return;
      const proto::SharedFd descriptor = reclaimer_.adopt(std::move(frame->descriptor));
      if (!request.ParseFromArray(frame->payload.data(), static_cast<int>(frame->payload.size()))) {
        throw ProtocolError("a frame is not a request");
      }
      if (request.id() != 0) {
        session.begin_call(request.id());
        if (session.backlog() > backlog_that_pauses) client.state = Client::State::paused;
      }
      if (must_catch_up(broker_, session.peer(), request)) {
        deferred_.emplace_back(session.peer(), std::move(request));
      } else {
        handle(client, request, descriptor);
      }
    }
  } catch (const ProtocolError& violation) {
    expel(client, violation.what());
  }
}

void Server::handle(Client& client, wire::Request& request, const proto::SharedFd& descriptor) {
  const core::Call call{client.session.peer(), request.id()};
  dispatch({broker_, client.session, call, Clock::now(), descriptor}, request);
}

// Handles everything that any client had written by now. Sends are not acknowledged, so this is what lets
// "the queue is empty" mean that nothing was sent.
void Server::catch_up() {
  // A fork that is read here adds a client, which may have written too.
  for (PeerId done = 0; done < last_peer_;) {
    std::vector<pollfd> sockets;
    std::vector<Client*> polled;
    for (auto next = clients_.upper_bound(done); next != clients_.end(); ++next) {
      sockets.push_back({next->second.session.socket(), POLLIN, 0});
      polled.push_back(&next->second);
    }
    done = last_peer_;
    TEMP_FAILURE_RETRY(poll(sockets.data(), sockets.size(), 0));
    for (std::size_t at = 0; at < sockets.size(); ++at) {
      if (sockets[at].revents != 0) read_all_sent(*polled[at], (sockets[at].revents & POLLHUP) != 0);
    }
  }
}

void Server::read_all_sent(Client& client, bool hung_up) {
  if (hung_up && client.state == Client::State::expelled) return drop(client);
  int unread = 0;
  ioctl(client.session.socket(), FIONREAD, &unread);
  while (client.state == Client::State::reading && (unread > 0 || hung_up)) {
    const std::optional<std::size_t> bytes = read(client);
    if (!bytes || *bytes == 0) return;
    unread -= static_cast<int>(*bytes);
  }
}

void Server::answer_deferred() {
  auto calls = std::exchange(deferred_, {});
  catch_up();
  for (auto& [peer, request] : calls) {
    const auto found = clients_.find(peer);
    if (found == clients_.end() || found->second.state == Client::State::expelled) continue;
    try {
      handle(found->second, request, nullptr);
    } catch (const ProtocolError& violation) {
      expel(found->second, violation.what());
    }
  }
}

void Server::flush(Client& client) {
  const PeerId peer = client.session.peer();
  const WriteStatus status = client.session.flush();
  if (status == WriteStatus::broken) stop_writing(client);
  if (client.session.backlog() > backlog_that_expels) return expel(client, "it does not read its replies");

  if (status == WriteStatus::postponed) {
    mailroom_.flush_within(peer, client.retry_delay);
    client.retry_delay = std::min(2 * client.retry_delay, 100ms);
  }
  if (status == WriteStatus::done) client.retry_delay = 1ms;
  if (status == WriteStatus::socket_full && !std::exchange(client.awaits_room, true)) {
    await(client, Watch::wait_write, [this, peer](Client& ready) {
      ready.awaits_room = false;
      mailroom_.flush_now(peer);
    });
  }
  if (client.state == Client::State::paused && client.session.backlog() == 0) {
    client.state = Client::State::reading;
    handle_frames(client);
    await_input(client);
  }
}

// What the client can no longer be sent goes to the next receiver.
void Server::stop_writing(Client& client) {
  client.session.stop_writing();
  while (const auto batch = client.session.take_undelivered()) {
    registry_.channels().give_back({client.session.peer(), batch->source}, batch->bundles);
  }
}

void Server::expel(Client& client, std::string_view reason) {
  spdlog::warn("ended the connection of client {}: {}", client.session.peer(), reason);
  wire::Event event;
  proto::write_failure(*event.mutable_farewell(),
                       proto::error(ErrorCode::broker_lost, "the broker ended this connection: {}", reason));
  client.session.send(event);
  client.session.flush();
  stop_writing(client);
  shutdown(client.session.socket(), SHUT_WR);
  registry_.dismiss(client.session.peer());
  client.state = Client::State::expelled;
  await(client, Watch::wait_error, [this](Client& gone) { drop(gone); });
}

void Server::drop(Client& client) {
  const PeerId peer = client.session.peer();
  spdlog::debug("client {} has gone", peer);
  stop_writing(client);
  mailroom_.remove(peer);
  registry_.drop(peer, Clock::now());
  reclaimer_.destroy(std::make_shared<proto::FrameReader>(std::move(client.session.reader())));
  clients_.erase(peer);
}

void Server::end_turn() {
  if (!deferred_.empty()) answer_deferred();
  const core::Time now = Clock::now();
  registry_.advance(now);
  while (const Session* session = mailroom_.take_due(now)) flush(clients_.at(session->peer()));
  // Waiting again takes a system call, which is better made once the replies are on their way.
  if (const auto reader = clients_.find(std::exchange(just_read_, 0)); reader != clients_.end())
    await_input(reader->second);

  if (options_.idle_exit && !idle_deadline_ && clients_.empty() && registry_.keeps_nothing()) {
    idle_deadline_ = now + *options_.idle_exit;
  }
  if (idle_deadline_ && now >= *idle_deadline_) io_.stop();
  if (!deferred_.empty()) wake_by(now);
  wake_by(idle_deadline_);
  wake_by(registry_.next_deadline());
  wake_by(mailroom_.next_deadline());
}

void Server::wake_by(std::optional<core::Time> deadline) {
  if (!deadline || *deadline >= timer_.expiry()) return;
  timer_.expires_at(*deadline);
  timer_.async_wait([this](const boost::system::error_code& replaced) {
    if (replaced) return;
    timer_.expires_at(core::Time::max());
    end_turn();
  });
}

}  // namespace

void serve(Listener& listener, const Options& options, const std::function<void()>& on_ready) {
  Server server(listener, options);
  on_ready();
  server.run();
}

}  // namespace tensorbus::server
