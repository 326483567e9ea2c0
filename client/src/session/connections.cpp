#include "client/src/session/connections.h"

#include <pthread.h>

#include <map>
#include <mutex>
#include <set>

#include "base/unix_socket.h"
#include "client/src/session/connection.h"

namespace tensorbus::detail {
namespace {

// Its mutex comes before any connection's. A connection's destructor takes it.
struct Connections {
  std::mutex mutex;
  std::set<Connection*> all;
  std::map<std::uint64_t, Connection*> by_broker;
};

// Never destroyed, because tensors in static objects may outlive anything that is.
Connections& connections() {
  static auto* const everyone = new Connections;
  return *everyone;
}

void before_fork() {
  connections().mutex.lock();
  for (Connection* connection : connections().all) connection->before_fork();
}

template <void (Connection::*Resume)() noexcept>
void after_fork() {
  const int fork_error = errno;
  for (Connection* connection : connections().all) (connection->*Resume)();
  connections().mutex.unlock();
  errno = fork_error;
}

[[gnu::constructor]] void watch_forks() {
  pthread_atfork(before_fork, after_fork<&Connection::after_fork_in_parent>,
                 after_fork<&Connection::after_fork_in_child>);
}

}  // namespace

std::shared_ptr<Connection> connection_to(const std::filesystem::path& socket) {
  Connections& known = connections();
  // These outlive each lock, in case one of them is the last reference.
  std::shared_ptr<Connection> fresh;
  std::shared_ptr<Connection> existing;
  {
    const std::lock_guard no_fork(known.mutex);
    base::Fd stream = base::connect_if_listening(socket);
    if (!stream) return nullptr;
    fresh = std::make_shared<Connection>(std::move(stream), absolute(socket));
    known.all.insert(fresh.get());
  }
  fresh->greet();

  const std::lock_guard held(known.mutex);
  Connection*& chosen = known.by_broker[fresh->first_broker_id()];
  if (chosen != nullptr) existing = chosen->weak_from_this().lock();
  if (existing && !existing->is_lost(existing->lock())) return existing;
  chosen = fresh.get();
  return fresh;
}

void unregister_connection(Connection& connection, const std::function<void()>& close_socket) {
  Connections& known = connections();
  const std::lock_guard no_fork(known.mutex);
  known.all.erase(&connection);
  std::erase_if(known.by_broker, [&](const auto& entry) { return entry.second == &connection; });
  close_socket();
}

}  // namespace tensorbus::detail
