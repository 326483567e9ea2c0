#include "daemon/core/taken_requests.h"

#include <algorithm>

namespace tensorbus::core {

void CallTally::count(const proto::Envelope& last) {
  using Kind = proto::Envelope::Kind;
  if (last.kind == Kind::remote_error) {
    ++remote_errors;
  } else if (last.kind == Kind::worker_lost) {
    ++workers_lost;
  } else {
    const double seconds = std::max(std::chrono::duration<double>(last.time).count(), 0.0);
    ++answered;
    ++by_latency.at(
        static_cast<std::size_t>(std::ranges::lower_bound(latency_bounds, seconds) - latency_bounds.begin()));
    total_seconds += seconds;
  }
}

void TakenRequests::add(proto::CallKey call, Taken taken) {
  all_.insert_or_assign(call, taken);
  record(recorder_, call, taken);
}

bool TakenRequests::cancel(proto::CallKey call) {
  const auto found = all_.find(call);
  if (found == all_.end() || std::exchange(found->second.is_cancelled, true)) return false;
  record(recorder_, call, found->second);
  outbox_.cancelled(found->second.worker, call);
  return true;
}

void TakenRequests::end(proto::CallKey call) {
  if (all_.erase(call) > 0) record(recorder_, call, {0});
}

const TakenRequests::Taken* TakenRequests::find(proto::CallKey call, PeerId worker) const {
  const auto found = all_.find(call);
  return found != all_.end() && found->second.worker == worker ? &found->second : nullptr;
}

void TakenRequests::record(Recorder& recorder, proto::CallKey call, const Taken& taken) const {
  const auto& [worker, is_cancelled] = taken;
  recorder.add(records::TakenRequest{route_, call, worker, is_cancelled});
}

void TakenRequests::save(Recorder& recorder) const {
  for (const auto& [call, taken] : all_) record(recorder, call, taken);
}

}  // namespace tensorbus::core
