#include "daemon/core/gpu_grace_holds.h"

#include <algorithm>

#include "daemon/core/restorer.h"

namespace tensorbus::core {

void GpuGraceHolds::add(PeerId peer, std::string description, std::vector<Hold> holds, Time deadline) {
  if (holds.empty()) return;
  GraceHold hold{std::move(description), {std::move(holds), {}, {}, {}}, deadline};
  for (const Hold& storage : hold.held.holds) {
    if (!storage->is_borrowed()) hold.devices.insert(storage->spec().device);
  }
  record(recorder_, peer, hold);
  state_.all.emplace(peer, std::move(hold));
}

void GpuGraceHolds::end(PeerId peer) {
  if (state_.all.erase(peer) > 0) recorder_.add(records::GraceHold{peer});
}

void GpuGraceHolds::advance(Time now) {
  for (auto next = state_.all.begin(); next != state_.all.end();) {
    if (const auto& [peer, hold] = *next++; hold.deadline <= now) end(peer);
  }
}

std::optional<Time> GpuGraceHolds::next_deadline() const {
  std::optional<Time> first;
  for (const auto& [peer, hold] : state_.all) first = std::min(first.value_or(Time::max()), hold.deadline);
  return first;
}

std::set<DeviceId> GpuGraceHolds::devices() const {
  std::set<DeviceId> devices;
  for (const auto& [peer, hold] : state_.all) devices.insert(hold.devices.begin(), hold.devices.end());
  return devices;
}

void GpuGraceHolds::visit(const BundleVisitor& visitor) const {
  for (const auto& [peer, hold] : state_.all) visitor(hold.description + " (ending)", hold.held);
}

void GpuGraceHolds::record(Recorder& recorder, PeerId peer, const GraceHold& hold) {
  // The storages give `devices` again.
  const auto& [description, held, deadline, devices] = hold;
  records::GraceHold saved{peer, description, {}, deadline};
  held.write_storages(saved.storages);
  recorder.add(saved);
}

void GpuGraceHolds::save(Recorder& recorder) const {
  const auto& [all] = state_;
  for (const auto& [peer, hold] : all) record(recorder, peer, hold);
}

void GpuGraceHolds::restore(Restorer& restorer) {
  for (const auto& [peer, saved] : restorer.saved.grace_holds) {
    add(peer, saved.description, restorer.storages_in(saved.storages), saved.deadline);
  }
}

}  // namespace tensorbus::core
