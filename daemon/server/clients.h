#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include <boost/asio/io_context.hpp>

#include "daemon/server/exit_watcher.h"
#include "daemon/server/handlers.h"
#include "daemon/server/ready_set.h"
#include "daemon/server/socket_io.h"
#include "daemon/server/watch.h"

namespace tensorbus::server {

// The connections: reading their requests, writing their events, and ending them.
class Clients {
 public:
  // `end_turn` follows each event of a socket. It is to call answer_deferred() and then flush().
  Clients(boost::asio::io_context& io, BrokerState& broker, Succession& succession, ExitWatcher& exits,
          std::function<void()> end_turn)
      : io_(io),
        broker_(broker),
        succession_(succession),
        sockets_(succession, broker.warnings),
        exits_(exits),
        end_turn_(std::move(end_turn)) {}

  // The socket must be in the store. Throws Error.
  Session& add(core::PeerId peer, const base::SharedFd& socket);
  // Goes on with the last broker's sessions: first these calls of theirs, and then what it had not got to.
  void resume(std::span<const core::Call> waiting);

  // Handles everything that any client had written by now.
  void read_all_clients();
  void answer_deferred();
  void flush(core::Time now);

  [[nodiscard]] bool empty() const { return clients_.empty(); }
  [[nodiscard]] bool has_deferred() const { return !deferred_.empty(); }

 private:
  struct Client {
    Client(boost::asio::io_context& io, Session& its_session)
        : session(its_session), watch(io, session.socket()) {}

    Session& session;
    Watch watch;
    bool paused = false;  // Until its backlog has gone.
    bool is_shut_out = false;
    bool awaits_input = false;
    bool awaits_room = false;
    std::chrono::milliseconds retry_delay{1};
  };

  Client& insert(Session& session);
  // Runs `action` and ends the turn, unless the client has gone by then.
  template <typename Action>
  void await(Client& client, Watch::wait_type event, Action action);
  void await_input(Client& client);

  // Returns the bytes read, or nothing if the client has gone.
  std::optional<std::size_t> read(Client& client, std::size_t most_bytes);
  void read_all_sent(Client& client, bool hung_up);
  void handle_frames(Client& client);
  void handle_or_defer(Client& client, wire::Request& request, const base::SharedFd& descriptor,
                       core::Time since);
  void handle(Client& client, wire::Request& request, const base::SharedFd& descriptor, core::Time since);
  void handle_put_off(core::Call call, bool may_defer);

  void flush(Client& client);
  void stop_writing(Client& client);
  void expel(Client& client, std::string_view reason);
  void shut_out(Client& client);
  void skip_frames(Client& client);
  void drop(Client& client);

  boost::asio::io_context& io_;
  BrokerState& broker_;
  Succession& succession_;
  SocketIo sockets_;
  ExitWatcher& exits_;
  std::function<void()> end_turn_;
  std::map<core::PeerId, Client> clients_;
  ReadySet ready_;
  std::vector<core::PeerId> just_read_;
  // Calls that wait for read_all_clients().
  std::vector<core::Call> deferred_;
};

}  // namespace tensorbus::server
