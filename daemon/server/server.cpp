#include "daemon/server/server.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <spdlog/spdlog.h>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/text.h"
#include "daemon/server/clients.h"
#include "daemon/server/listener.h"
#include "daemon/server/metrics.h"
#include "daemon/server/succession.h"
#include "daemon/store/signals.h"

namespace tensorbus::server {
namespace {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;
using core::PeerId;

// With no client, this is how often it looks whether any could still come.
constexpr std::chrono::seconds socket_check_period{10};

class Server {
 public:
  Server(const Options& options, base::Fd socket, store::Inheritance inheritance, store::Program program);

  void run();

 private:
  // Calls the handler, and ends the turn, each time that the descriptor is readable.
  void on_readable(Watch& watch, void (Server::*handler)());
  void handle_signal();
  void accept_client();
  void find_socket_file();
  void start_metrics();
  Readings readings();

  void end_turn();
  void stop_if_unused(core::Time now);
  void wake_by(std::optional<core::Time> deadline);

  Options options_;
  store::Signals signals_{SIGTERM, SIGINT, SIGHUP};
  Listener listener_;
  asio::io_context io_{1};
  asio::steady_timer timer_{io_, core::Time::max()};
  Succession succession_;
  BrokerState broker_{options_.quota, options_.client_limits,
                      [this](const base::Fd& file) { return succession_.files().name_of(file); }};
  ExitWatcher exits_{io_, broker_.registry.grace_holds(), [this] { end_turn(); }};
  Clients clients_{io_, broker_, succession_, exits_, [this] { end_turn(); }};
  Watch signal_watch_{io_, signals_.descriptor()};
  Watch door_watch_{io_, listener_.descriptor()};
  base::SharedFd socket_file_;  // Null if this process cannot see it.
  std::optional<core::Time> idle_deadline_;
  std::optional<Metrics> metrics_;
};

Server::Server(const Options& options, base::Fd socket, store::Inheritance inheritance,
               store::Program program)
    : options_(options),
      listener_(std::move(socket), options.socket, options.group),
      succession_(std::move(inheritance), std::move(program)) {
  broker_.serve_child = [this](PeerId peer, const base::SharedFd& childs) {
    Session& child = clients_.add(peer, childs);
    child.greeted = true;
    child.is_from_fork = true;
  };
  options_.lanes.make_file = [this] {
    base::SharedFd file = succession_.files().adopt(proto::create_board_file());
    succession_.files().keep(*file);
    return file;
  };
  broker_.registry.channels().boards().set_options(options_.lanes);
}

void Server::run() {
  if (!options_.metrics_address.empty()) start_metrics();
  find_socket_file();
  const std::vector<core::Call> waiting = succession_.take_over(broker_);
  on_readable(signal_watch_, &Server::handle_signal);
  on_readable(door_watch_, &Server::accept_client);

  std::string facts = fmt::format("with a quota of {}", base::describe_bytes(options_.quota.host_bytes));
  if (metrics_) facts += fmt::format(", and metrics on port {}", metrics_->port());
  if (!succession_.is_first()) {
    facts += fmt::format(", and {} names from before {}", broker_.registry.names().count(),
                         succession_.is_upgrade() ? "an upgrade" : "a restart");
  }
  succession_.report_ready();
  spdlog::info("listening at {} as pid {}, {}", base::quote(options_.socket.native()), getpid(), facts);
  clients_.resume(waiting);
  end_turn();
  io_.run();
}

void Server::on_readable(Watch& watch, void (Server::*handler)()) {
  watch.async_wait(Watch::wait_read, [this, &watch, handler](const boost::system::error_code& failure) {
    if (failure) throw boost::system::system_error(failure);
    (this->*handler)();
    on_readable(watch, handler);
    end_turn();
  });
}

void Server::handle_signal() try {
  const int signal = signals_.take();
  if (signal == SIGHUP) succession_.hand_over(listener_.descriptor());
  if (signal == SIGTERM || signal == SIGINT) io_.stop();
} catch (const Error& failure) {
  spdlog::error("there is no upgrade, and this broker goes on: {}", failure.what());
}

void Server::accept_client() {
  base::SharedFd socket;
  try {
    socket = succession_.files().adopt(listener_.accept());
    if (!socket) return;
    succession_.files().keep(*socket);
    clients_.add(broker_.new_peer(), socket);
  } catch (const Error& reason) {
    if (socket) turn_away(*socket, reason);
    broker_.warnings.add(WarningKind::turned_away, reason.what());
  }
}

// A successor could find another broker's socket at the path, so it takes the first one's descriptor.
void Server::find_socket_file() {
  store::Files& files = succession_.files();
  socket_file_ = files.claim(store::socket_file_name);
  if (socket_file_) return;
  socket_file_ = files.adopt(base::Fd(::open(options_.socket.c_str(), O_PATH | O_CLOEXEC)));
  if (socket_file_) files.keep(*socket_file_, store::socket_file_name);
}

void Server::start_metrics() try {
  metrics_.emplace(
      options_.metrics_address, [this](std::function<void()> task) { asio::post(io_, std::move(task)); },
      [this] { return readings(); });
} catch (const Error& failure) {
  // A broker that did not start would lose all that it has inherited, and that matters more.
  if (succession_.is_first()) throw;
  spdlog::error("{}", failure.what());
}

Readings Server::readings() {
  Readings readings{totals_of(broker_.registry), activity_of(broker_), broker_.warnings.totals(),
                    broker_.last_peer, succession_.journal().bytes()};
  for (const core::RouteListing::Summary& summary : broker_.registry.channels().listing().summaries()) {
    if (summary.route->kind == RouteKind::service)
      readings.services[summary.route->name] = summary.route->tally;
  }
  return readings;
}

void Server::end_turn() {
  clients_.answer_deferred();
  const core::Time now = Clock::now();
  broker_.advance(now);
  exits_.prune();
  clients_.flush(now);
  succession_.end_turn(now);

  if (clients_.empty()) {
    stop_if_unused(now);
  } else {
    idle_deadline_.reset();
  }
  if (clients_.has_deferred()) wake_by(now);
  wake_by(core::earliest({idle_deadline_, broker_.next_deadline(), succession_.next_deadline()}));
}

void Server::stop_if_unused(core::Time now) {
  if (options_.idle_exit && !idle_deadline_ && broker_.registry.keeps_nothing())
    idle_deadline_ = now + *options_.idle_exit;
  if (idle_deadline_ && now >= *idle_deadline_) io_.stop();

  struct stat status {};
  if (!socket_file_ || fstat(socket_file_->get(), &status) != 0) return;
  if (status.st_nlink > 0) return wake_by(now + socket_check_period);
  spdlog::warn("the socket has been removed and the last client has gone, so this broker stops");
  io_.stop();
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

void serve(const Options& options, store::Inheritance inheritance, store::Program program) {
  base::Fd socket = inheritance.take(store::listener_name);
  Server(options, std::move(socket), std::move(inheritance), std::move(program)).run();
}

}  // namespace tensorbus::server
