#pragma once

#include <functional>
#include <vector>

#include "daemon/core/registry.h"
#include "daemon/core/restorer.h"
#include "daemon/server/event_writer.h"
#include "daemon/server/marks.h"
#include "daemon/server/pipes.h"
#include "daemon/server/sessions.h"

namespace tensorbus::server {

// What a broker has read, for as long as it builds itself up from that.
struct Restoration {
  using Files = std::function<base::SharedFd(const std::string& name)>;

  Restoration(journal::Contents inherited, core::Registry& registry, const Files& files)
      : contents(std::move(inherited)),
        restorer{contents.core, registry.accounts(), registry.storages(),
                 [files](const std::string& name) { return name.empty() ? nullptr : files(name); }} {}

  journal::Contents contents;
  core::Restorer restorer;
};

// All that the handlers work on, and that the journal keeps. Nothing here touches a socket.
struct BrokerState {
  BrokerState(core::QuotaLimits quota, core::ClientLimits client_limits,
              core::Recorder::FileNames file_names);
  BrokerState(const BrokerState&) = delete;
  BrokerState& operator=(const BrokerState&) = delete;
  // Nothing of its end is recorded or reported.
  ~BrokerState();

  core::PeerId new_peer();
  // Does what is due by now. Call it after each batch of requests, and at next_deadline().
  void advance(core::Time now);
  [[nodiscard]] std::optional<core::Time> next_deadline() const;

  // Gives the recorder's sink all that has changed. No request may be in hand.
  void record_changes();
  // All changes must have been recorded.
  void save(const journal::Gatherer::Sink& sink) const;
  // For an empty state, whose recorder has no sink yet. `files` gives the inherited file of a name, or null.
  // Throws Error or ProtocolError.
  std::unique_ptr<Restoration> restore(journal::Contents inherited, const Restoration::Files& files);
  // Finishes that, once changes are recorded again. Returns the calls to handle again, oldest first.
  std::vector<core::Call> resume(std::unique_ptr<Restoration> restoration, core::Time now);

  // These three are common to the brokers that follow each other at one store.
  std::uint64_t broker_id = proto::random_word();
  std::uint64_t crashes = 0;
  core::PeerId last_peer = 0;

  journal::Gatherer recorder;
  WarningLog warnings;
  EventWriter events{warnings};
  core::Registry registry;
  Sessions sessions{recorder};
  Marks marks{registry, recorder};
  Pipes pipes{registry.tickets(), recorder};
  // Starts serving a forked child's socket. Throws Error.
  std::function<void(core::PeerId, const base::SharedFd&)> serve_child;
};

}  // namespace tensorbus::server
