#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <vector>

#include <boost/asio/io_context.hpp>

#include "daemon/server/exit_watcher.h"
#include "daemon/server/handlers.h"
#include "daemon/server/watch.h"

namespace tensorbus::server {

// The connections: reading their requests, writing their events, and ending them.
class Clients {
 public:
  struct Hooks {
    // After each event of a socket. It is to call answer_deferred() and then flush().
    std::function<void()> end_turn;
    // Before all clients are read. It is to add those who may have written without waiting to be accepted.
    std::function<void()> accept_rejoiners;
  };

  Clients(boost::asio::io_context& io, HandlerContext& broker, Reclaimer& reclaimer,
          journal::Journal& journal, ExitWatcher& exits, Hooks hooks)
      : io_(io),
        broker_(broker),
        reclaimer_(reclaimer),
        journal_(journal),
        exits_(exits),
        hooks_(std::move(hooks)) {}

  // Throws Error if the socket cannot be kept across a crash.
  Session& add(core::PeerId peer, const base::SharedFd& socket);

  // After an upgrade: first each session, then each of their waiting calls, and then what they had not got
  // to.
  void resume(Session session);
  void resume(core::PeerId peer, wire::Request request);
  void handle_unread();
  // For an upgrade. Every open call is in its session, also those that have been put off.
  std::vector<Session*> sessions();

  // Handles everything that any client had written by now.
  void read_all_clients();
  void answer_deferred();
  void flush(core::Time now);

  [[nodiscard]] bool empty() const { return clients_.empty(); }
  [[nodiscard]] bool has_deferred() const { return !deferred_.empty(); }

 private:
  struct Client {
    Client(boost::asio::io_context& io, Session its_session)
        : session(std::move(its_session)), watch(io, session.socket()) {}

    [[nodiscard]] bool is_read() const { return !paused && !session.expelled; }

    Session session;
    Watch watch;
    bool paused = false;  // Until its backlog has gone.
    bool awaits_input = false;
    bool awaits_room = false;
    std::chrono::milliseconds retry_delay{1};
  };

  Client& insert(Session&& session);
  // Runs `action` and ends the turn, unless the client has gone by then.
  template <typename Action>
  void await(Client& client, Watch::wait_type event, Action action);
  void await_input(Client& client);
  void await_hang_up(Client& client);

  // Returns the bytes read, or nothing if the client has gone.
  std::optional<std::size_t> read(Client& client, std::size_t most_bytes);
  void read_all_sent(Client& client, bool hung_up);
  void handle_frames(Client& client);
  void handle_or_defer(Client& client, wire::Request& request, const base::SharedFd& descriptor);
  void handle(Client& client, wire::Request& request, const base::SharedFd& descriptor);

  void flush(Client& client);
  void stop_writing(Client& client);
  void expel(Client& client, std::string_view reason);
  void drop(Client& client);

  boost::asio::io_context& io_;
  HandlerContext& broker_;
  Reclaimer& reclaimer_;
  journal::Journal& journal_;
  ExitWatcher& exits_;
  Hooks hooks_;
  std::map<core::PeerId, Client> clients_;
  core::PeerId just_read_ = 0;
  // Calls that wait for read_all_clients().
  std::vector<core::Call> deferred_;
};

}  // namespace tensorbus::server
