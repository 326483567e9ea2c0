#include "daemon/server/server.h"

#include <spdlog/spdlog.h>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/text.h"
#include "daemon/server/clients.h"
#include "daemon/server/ghosts.h"
#include "daemon/server/listener.h"
#include "daemon/server/metrics.h"
#include "daemon/server/succession.h"
#include "daemon/store/signals.h"

namespace tensorbus::server {
namespace {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;
using core::PeerId;

class Server {
 public:
  Server(const Options& options, base::Fd socket, store::Inheritance inheritance, store::Program program);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    events_.shut_down();
    succession_.journal().close();
  }

  void run();

 private:
  // Calls the handler, and ends the turn, each time that the descriptor is readable.
  void on_readable(Watch& watch, void (Server::*handler)());
  void handle_signal();
  void accept_client();
  void accept_rejoiners();
  Session& add_client(const base::SharedFd& socket);
  void add_ghost(PeerId parent, base::Fd childs_socket);
  void drop_ghosts(const std::vector<PeerId>& gone);

  void start_metrics();
  void resume(std::unique_ptr<Handover> restored);
  void upgrade();
  void tidy_journal();

  void end_turn();
  void wake_by(std::optional<core::Time> deadline);

  Options options_;
  store::Signals signals_{SIGTERM, SIGINT, SIGHUP};
  Listener listener_;
  asio::io_context io_{1};
  asio::steady_timer timer_{io_, core::Time::max()};
  WarningLog warnings_;
  Reclaimer reclaimer_;
  Succession succession_;
  EventWriter events_{reclaimer_, warnings_};
  core::Registry registry_{options_.quota, options_.client_limits, events_, succession_.journal()};
  HandlerContext broker_;
  ExitWatcher exits_{io_, registry_.grace_holds(), [this] { end_turn(); }};
  Clients clients_{io_,        broker_,
                   reclaimer_, succession_.journal(),
                   exits_,     {[this] { end_turn(); }, [this] { accept_rejoiners(); }}};
  Ghosts ghosts_{io_,
                 {std::bind_front(&Server::add_ghost, this), std::bind_front(&Server::drop_ghosts, this)}};
  Watch signal_watch_{io_, signals_.descriptor()};
  Watch door_watch_{io_, listener_.descriptor()};
  std::optional<core::Time> idle_deadline_;
  std::optional<Metrics> metrics_;
};

Server::Server(const Options& options, base::Fd socket, store::Inheritance inheritance,
               store::Program program)
    : options_(options),
      listener_(std::move(socket), options.group),
      succession_(std::move(inheritance), std::move(program)),
      broker_{registry_,
              events_,
              warnings_,
              succession_.lineage(),
              succession_.journal().answers(),
              [this](const base::SharedFd& childs) {
                Session& child = add_client(childs);
                child.greeted = true;
                child.is_from_fork = true;
                return child.peer();
              }} {}

void Server::run() {
  if (!options_.metrics_address.empty()) start_metrics();
  auto restored = succession_.take_over(registry_, reclaimer_);
  events_.open();
  if (restored) resume(std::move(restored));
  on_readable(signal_watch_, &Server::handle_signal);
  on_readable(door_watch_, &Server::accept_client);

  std::string facts = fmt::format("with a quota of {}", base::describe_bytes(options_.quota.host_bytes));
  if (metrics_) facts += fmt::format(", and metrics on port {}", metrics_->port());
  if (!succession_.is_first()) {
    facts += fmt::format(", and {} names from before {}", registry_.names().count(),
                         succession_.is_upgrade() ? "an upgrade" : "a restart");
  }
  succession_.report_ready();
  spdlog::info("listening at {} as pid {}, {}", base::quote(listener_.path()), getpid(), facts);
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

void Server::handle_signal() {
  const int signal = signals_.take();
  if (signal == SIGHUP) upgrade();
  if (signal == SIGTERM || signal == SIGINT) io_.stop();
}

void Server::accept_client() {
  base::SharedFd socket;
  try {
    socket = reclaimer_.adopt(listener_.accept());
    if (socket) add_client(socket);
  } catch (const Error& reason) {
    if (socket) turn_away(*socket, reason);
    warnings_.add(WarningKind::turned_away, reason.what());
  }
}

void Server::accept_rejoiners() {
  if (!registry_.has_ghosts()) return;
  for (int caller = 0; caller < SOMAXCONN && listener_.has_callers(); ++caller) accept_client();
}

Session& Server::add_client(const base::SharedFd& socket) {
  idle_deadline_.reset();
  return clients_.add(++succession_.lineage().last_peer, socket);
}

void Server::add_ghost(PeerId parent, base::Fd childs_socket) {
  const PeerId child = ++succession_.lineage().last_peer;
  const base::SharedFd socket = reclaimer_.adopt(std::move(childs_socket));
  try {
    succession_.journal().keep_socket(child, *socket);
    ghosts_.add(child, socket);
    registry_.fork_ghost(parent, child);
  } catch (const Error& failure) {
    succession_.journal().peer_gone(child);
    warnings_.add(WarningKind::lost_fork, failure.what());
  }
  end_turn();
}

void Server::drop_ghosts(const std::vector<PeerId>& gone) {
  // A client may have rejoined, sent a value and exited, all before its new socket was read. That value lies
  // in a segment that only the ghost keeps, so the new socket must be read before the ghost goes.
  clients_.read_all_clients();
  for (const PeerId ghost : gone) {
    registry_.drop(ghost, Clock::now());
    succession_.journal().peer_gone(ghost);
  }
  measure_inherited(registry_);
  end_turn();
}

void Server::start_metrics() try {
  metrics_.emplace(
      options_.metrics_address, [this](std::function<void()> task) { asio::post(io_, std::move(task)); },
      [this] {
        return Readings{totals_of(registry_), activity_of(broker_), warnings_.totals(),
                        succession_.lineage().last_peer, succession_.journal().bytes()};
      });
} catch (const Error& failure) {
  // A broker that did not start would lose the names that it has inherited, and those matter more.
  if (succession_.is_first()) throw;
  spdlog::error("{}", failure.what());
}

void Server::resume(std::unique_ptr<Handover> restored) {
  if (!restored->restorer.lost_names.empty()) {
    spdlog::error(
        "{} names are lost, {} among them, because the store lacks their memory. Raise "
        "FileDescriptorStoreMax.",
        restored->restorer.lost_names.size(), base::quote(restored->restorer.lost_names.front()));
  }
  for (const auto& [ghost, socket] : restored->ghosts) ghosts_.add(ghost, socket);
  for (Session& session : restored->sessions) clients_.resume(std::move(session));
  for (const core::HandleKey& handle : restored->restorer.watched) registry_.channels().watch(handle);
  for (auto& [since, call] : restored->waiting_calls) clients_.resume(call.first, std::move(call.second));
  restored.reset();
  clients_.handle_unread();
}

void Server::upgrade() try {
  succession_.check_successor();
  reclaimer_.finish();
  succession_.hand_over(registry_, clients_.sessions(), ghosts_.sockets(), listener_.descriptor());
} catch (const Error& failure) {
  spdlog::error("there is no upgrade, and this broker goes on: {}", failure.what());
}

void Server::tidy_journal() try {
  if (succession_.journal().wants_rewrite()) succession_.rewrite_journal(registry_);
} catch (const Error& failure) {
  warnings_.add(WarningKind::journal, failure.what());
}

void Server::end_turn() {
  clients_.answer_deferred();
  const core::Time now = Clock::now();
  registry_.advance(now);
  exits_.prune();
  warnings_.advance(now);
  clients_.flush(now);
  tidy_journal();

  if (options_.idle_exit && !idle_deadline_ && clients_.empty() && !registry_.has_ghosts() &&
      registry_.keeps_nothing()) {
    idle_deadline_ = now + *options_.idle_exit;
  }
  if (idle_deadline_ && now >= *idle_deadline_) io_.stop();
  if (clients_.has_deferred()) wake_by(now);
  wake_by(idle_deadline_);
  wake_by(registry_.next_deadline());
  wake_by(events_.next_deadline());
  wake_by(warnings_.next_deadline());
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
