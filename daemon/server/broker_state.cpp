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
  recorder.add(core::records::Counters{.last_peer = ++last_peer});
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

void BrokerState::save(const journal::Gatherer::Sink& sink) const {
  journal::Gatherer whole(recorder.file_names(), core::Recorder::Purpose::snapshot);
  whole.set_sink(sink);
  whole.add(core::records::Counters{.broker_id = broker_id, .crashes = crashes, .last_peer = last_peer});
  registry.save(whole);
  sessions.save(whole);
  marks.save(whole);
  pipes.save(whole);
  whole.flush();
}

std::unique_ptr<Restoration> BrokerState::restore(journal::Contents inherited,
                                                  const Restoration::Files& files) {
  auto restoration = std::make_unique<Restoration>(std::move(inherited), registry, files);
  auto& [contents, restorer] = *restoration;
  broker_id = contents.core.counters.broker_id;
  crashes = contents.core.counters.crashes;
  last_peer = contents.core.counters.last_peer;
  registry.restore(restorer);
  marks.restore(restorer, contents);
  pipes.restore(restorer, contents);
  for (const auto& [peer, saved] : contents.sessions) {
    if (const base::SharedFd socket = restorer.file_named(saved.socket()))
      sessions.add(peer, socket).restore(restorer, contents);
  }
  for (auto& [peer, session] : sessions.all()) events.add(session);
  return restoration;
}

std::vector<core::Call> BrokerState::resume(std::unique_ptr<Restoration> restoration, core::Time now) {
  const journal::Contents& contents = restoration->contents;
  registry.segments().visit([](core::Segment& segment) { segment.punch_again(); });
  registry.channels().boards().recall_all();
  for (const core::HandleKey& handle : restoration->restorer.watched) registry.channels().watch(handle);
  for (const auto& [peer, saved] : contents.core.peers) {
    if (sessions.find(peer) == nullptr) marks.keep_without_socket(peer, now);
  }
  pipes.look_at_all_soon(now);
  std::vector<core::Call> calls;
  calls.reserve(contents.calls.size());
  for (const auto& [call, saved] : contents.calls) calls.push_back(call);
  std::ranges::stable_sort(calls, {}, [&](core::Call call) { return contents.calls.at(call).since_ns(); });
  return calls;
}

}  // namespace tensorbus::server
