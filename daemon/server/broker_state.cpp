#include "daemon/server/broker_state.h"

#include <algorithm>

namespace tensorbus::server {

BrokerState::BrokerState(core::QuotaLimits quota, core::ClientLimits client_limits,
                         core::Recorder::FileNames file_names)
    : recorder(std::move(file_names)), registry(quota, client_limits, events, recorder) {}

BrokerState::~BrokerState() {
  recorder.set_sink(nullptr);
  events.remove_all();
}

core::PeerId BrokerState::new_peer() {
  recorder.add().mutable_counters()->set_last_peer(++last_peer);
  return last_peer;
}

void BrokerState::advance(core::Time now) {
  marks.advance(now);
  pipes.advance(now);
  registry.advance(now);
  warnings.advance(now);
}

std::optional<core::Time> BrokerState::next_deadline() const {
  return core::earliest({marks.next_deadline(), pipes.next_deadline(), registry.next_deadline(),
                         warnings.next_deadline(), events.next_deadline()});
}

void BrokerState::record_changes() {
  sessions.record_changes();
  recorder.flush();
}

void BrokerState::save(const core::Recorder::Sink& sink) const {
  core::Recorder whole = recorder.for_snapshot(sink);
  journal::Counters& counters = *whole.add().mutable_counters();
  counters.set_broker_id(broker_id);
  counters.set_crashes(crashes);
  counters.set_last_peer(last_peer);
  registry.save(whole);
  sessions.save(whole);
  marks.save(whole);
  pipes.save(whole);
  whole.flush();
}

std::unique_ptr<core::Restorer> BrokerState::restore(core::Snapshot snapshot, const Files& files) {
  auto restorer = std::make_unique<core::Restorer>(
      core::Restorer{std::move(snapshot), registry.accounts(), registry.storages(),
                     [files](const std::string& name) { return name.empty() ? nullptr : files(name); }});
  broker_id = restorer->saved.counters.broker_id();
  crashes = restorer->saved.counters.crashes();
  last_peer = restorer->saved.counters.last_peer();
  registry.restore(*restorer);
  marks.restore(*restorer);
  pipes.restore(*restorer);
  for (auto& [peer, saved] : restorer->saved.sessions) {
    if (const base::SharedFd socket = restorer->file_named(saved.socket()))
      sessions.add(peer, socket).restore(*restorer, saved);
  }
  for (auto& [peer, session] : sessions.all()) events.add(session);
  return restorer;
}

std::vector<core::Call> BrokerState::resume(std::unique_ptr<core::Restorer> restorer, core::Time now) {
  registry.segments().visit([](core::Segment& segment) { segment.punch_again(); });
  registry.channels().boards().recall_all();
  for (const core::HandleKey& handle : restorer->watched) registry.channels().watch(handle);
  for (const auto& [peer, description] : restorer->saved.peers) {
    if (sessions.find(peer) == nullptr) marks.keep_without_socket(peer, now);
  }
  pipes.look_at_all_soon(now);
  std::vector<core::Call> calls;
  for (const auto& [call, saved] : restorer->saved.calls) calls.push_back(call);
  std::ranges::stable_sort(calls, {},
                           [&](core::Call call) { return restorer->saved.calls.at(call).since_ns(); });
  return calls;
}

}  // namespace tensorbus::server
