#pragma once

#include <deque>
#include <functional>
#include <map>
#include <span>

#include "daemon/core/registry.h"
#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"
#include "daemon/journal/lineage.h"
#include "daemon/server/session.h"

// A whole broker as records, and back.
namespace tensorbus::server {

// What outlasts a crash.
void save_lasting(const core::Registry& registry, const journal::Lineage& lineage,
                  const core::Saver::Sink& sink);
// All of it. Returns the descriptors that the records mention, by name.
std::map<std::string, int> save_for_upgrade(core::Registry& registry, const journal::Lineage& lineage,
                                            std::span<Session* const> sessions,
                                            const core::Saver::Sink& sink);

// Builds an empty registry up from a journal, and has what the server must then go on with.
struct Handover {
  // Gives the inherited file of this name, or null.
  using Files = std::function<base::SharedFd(const std::string& name)>;

  // Throws Error or ProtocolError.
  Handover(core::Registry& registry, std::string_view bytes, const Files& files, bool is_upgrade);

  core::Restorer restorer;
  journal::Lineage lineage;
  std::map<core::PeerId, base::SharedFd> ghosts;
  std::deque<Session> sessions;
  // To be handled again, oldest first. Their sessions count them as open.
  std::multimap<std::uint64_t, std::pair<core::PeerId, wire::Request>> waiting_calls;
};

}  // namespace tensorbus::server
