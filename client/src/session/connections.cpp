#include "client/src/session/connections.h"

#include <map>
#include <set>

#include "base/errors.h"
#include "base/fork_hooks.h"
#include "base/unix_socket.h"

namespace tensorbus::detail {
namespace {

// A socket is made and closed under this mutex, so a forked child never has one that it does not know of.
std::mutex& connections_mutex() { return base::mutex_of(base::ForkStage::connections); }

struct Connections {
  std::set<Connection*> all;
  std::map<std::uint64_t, std::weak_ptr<Connection>> by_broker;
};

// Never destroyed, because tensors in static objects may outlive anything that is.
Connections& connections() {
  static auto* const everyone = new Connections;
  return *everyone;
}

template <void (Connection::*Step)() noexcept>
void for_each_connection() UNCHECKED_LOCKING {
  for (Connection* connection : connections().all) (connection->*Step)();
}

[[gnu::constructor]] void take_connections_through_forks() {
  base::set_fork_hooks(base::ForkStage::connections, {for_each_connection<&Connection::before_fork>,
                                                      for_each_connection<&Connection::after_fork_in_parent>,
                                                      for_each_connection<&Connection::after_fork_in_child>});
}

void end_connection(Connection* connection) {
  if (!connection->stop()) return;
  const std::lock_guard no_fork(connections_mutex());
  connections().all.erase(connection);
  std::erase_if(connections().by_broker, [](const auto& entry) { return entry.second.expired(); });
  connection->say_last_words();
  delete connection;
}

bool is_lost(Connection& connection) {
  const Lock lock(connection.mutex());
  return connection.link().is_lost() || connection.link().transport().is_closed();
}

std::shared_ptr<Connection> greeted_connection(const std::filesystem::path& socket) {
  // A broker that crashes between accepting a socket and committing that closes it.
  constexpr int most_attempts = 10;
  for (int attempt = 0; attempt < most_attempts; ++attempt) {
    std::shared_ptr<Connection> fresh;
    {
      const std::lock_guard no_fork(connections_mutex());
      base::Fd stream = base::connect_if_listening(socket);
      if (!stream) return nullptr;
      fresh = {new Connection(std::move(stream), absolute(socket)), end_connection};
      connections().all.insert(fresh.get());
    }
    if (fresh->greet()) return fresh;
  }
  throw base::error(ErrorCode::broker_lost, "the broker has stopped");
}

}  // namespace

std::shared_ptr<Connection> connection_with(std::uint64_t broker_id) {
  std::shared_ptr<Connection> existing;  // It outlives the lock, which the last reference takes.
  const std::lock_guard held(connections_mutex());
  if (const auto found = connections().by_broker.find(broker_id); found != connections().by_broker.end())
    existing = found->second.lock();
  return existing && !is_lost(*existing) ? existing : nullptr;
}

std::shared_ptr<Connection> connection_to(const std::filesystem::path& socket) {
  // These outlive the lock, which the last reference to a connection takes.
  std::shared_ptr<Connection> fresh = greeted_connection(socket);
  std::shared_ptr<Connection> existing;
  if (!fresh) return nullptr;

  const std::lock_guard held(connections_mutex());
  std::weak_ptr<Connection>& chosen = connections().by_broker[fresh->broker_id()];
  existing = chosen.lock();
  if (existing && !is_lost(*existing)) return existing;
  chosen = fresh;
  return fresh;
}

}  // namespace tensorbus::detail
