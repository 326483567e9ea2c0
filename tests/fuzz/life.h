#pragma once

#include <set>
#include <string>
#include <vector>

#include "daemon/server/handlers.h"

namespace tensorbus::fuzz {

// One broker's life: its handlers, core and journal in this process, with no socket.
struct Life {
  Life();

  // As a successor does, up to its first commit.
  void restore(journal::Contents contents);
  // And from there on.
  void resume();
  // These two give records. The first has all that was ever committed.
  const std::string& journal();
  std::string save();

  // What each client has been sent since the last time, unless it is stalled.
  using Events = std::multiset<std::pair<core::PeerId, std::string>>;
  Events take_events();

  core::PeerId connect();
  void handle(core::PeerId peer, wire::Request& request, const base::SharedFd& descriptor);
  void drop(core::PeerId peer);
  void drop_everyone();

  std::string describe_names();
  // It leaves out a GPU that has no segment, which a restart forgets.
  std::string describe_all();

  std::string records;
  server::BrokerState broker{{8 * proto::piece_bytes, 4 * proto::piece_bytes},
                             {.memory_bytes = 8 << 10, .segments = 3},
                             [](const base::Fd& /*file*/) { return "file"; }};
  core::Registry& registry = broker.registry;
  std::unique_ptr<server::Restoration> restoration;
  std::set<core::PeerId> stalled;  // Their sockets are full.
  core::Time now{};
};

}  // namespace tensorbus::fuzz
