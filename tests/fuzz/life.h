#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/server/handlers.h"

namespace tensorbus::fuzz {

server::Reclaimer& reclaimer();

// One broker's life: its handlers, core and journal in this process, with no socket.
struct Life {
  Life();
  Life(const Life&) = delete;
  Life& operator=(const Life&) = delete;
  ~Life() { events.shut_down(); }

  void restore(std::string_view journal, bool is_upgrade);
  std::string save();
  // What each client has been sent since the last time.
  using Events = std::multiset<std::pair<core::PeerId, std::string>>;
  Events take_events();

  core::PeerId connect();
  void handle(core::PeerId peer, wire::Request& request, const base::SharedFd& descriptor);
  void drop(core::PeerId peer);
  void drop_everyone();

  std::string describe_names();
  // It leaves out a GPU that has no segment, which an upgrade forgets.
  std::string describe_all();

  server::WarningLog warnings;
  server::EventWriter events{reclaimer(), warnings};
  core::Recorder recorder;
  core::Registry registry{{8 * proto::piece_bytes, 4 * proto::piece_bytes},
                          {.memory_bytes = 8 << 10, .segments = 3},
                          events,
                          recorder};
  journal::Lineage lineage{.first_broker_id = 1};
  journal::Journal::Answers answers;
  server::HandlerContext broker{
      registry, events, warnings, lineage, answers, [](const base::SharedFd& /*socket*/) -> core::PeerId {
        throw std::logic_error("no socket was sent");
      }};
  std::map<core::PeerId, server::Session> sessions;
  std::vector<core::PeerId> ghosts;
  core::Time now{};
  std::map<core::PeerId, std::size_t> taken_bytes;
};

}  // namespace tensorbus::fuzz
