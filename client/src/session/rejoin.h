#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <vector>

#include "client/src/memory/memory.h"
#include "client/src/routes/handles.h"

namespace tensorbus::detail {

// Reconnects after a crash of the broker, and tells its successor what this process has. Nothing here waits:
// all that the new broker must know goes ahead of any other request, in one stream.
class Rejoiner {
 public:
  Rejoiner(Memory& memory, Handles& handles, const std::filesystem::path& socket)
      : link_(memory.link), memory_(memory), handles_(handles), socket_(socket) {}

  // Until then there is nothing to tell, and the greeting is just made again.
  void note_greeted(const wire::Welcome& welcome) REQUIRES(connection_lock);
  // It goes up by one with each crash.
  [[nodiscard]] std::uint64_t current_broker_id() const { return current_broker_id_; }

  // Rejoins, or loses the connection. If the socket has no room for a caller yet, it does neither, and is
  // called again soon.
  void on_end_of_stream() REQUIRES(connection_lock);
  void after_fork_in_child() REQUIRES(connection_lock);

 private:
  bool has_broker_stopped() REQUIRES(connection_lock);
  void rejoin(base::Fd socket) REQUIRES(connection_lock);
  void register_storages() REQUIRES(connection_lock);
  void open_again(const SharedHandle& handle) REQUIRES(connection_lock);
  void call_unattended(wire::Request request, Calls::ReplyHandler on_reply) REQUIRES(connection_lock);

  Link& link_;
  Memory& memory_;
  Handles& handles_ GUARDED_BY(connection_lock);
  const std::filesystem::path& socket_;
  std::optional<std::uint64_t> first_broker_id_ GUARDED_BY(connection_lock);
  std::atomic<std::uint64_t> current_broker_id_ = 0;
  int silent_rejoins_ GUARDED_BY(connection_lock) = 0;
  std::optional<Clock::time_point> retries_until_ GUARDED_BY(connection_lock);
  // While these are open, the broker keeps all that this process had before a crash.
  std::vector<base::SharedFd> old_sockets_ GUARDED_BY(connection_lock);
};

}  // namespace tensorbus::detail
