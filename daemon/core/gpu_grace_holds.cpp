#include "daemon/core/gpu_grace_holds.h"

#include <algorithm>

#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"
#include "proto/bundle.h"

namespace tensorbus::core {

void GpuGraceHolds::add(PeerId peer, std::string description, std::vector<Hold> holds, Time deadline) {
  if (holds.empty()) return;
  GraceHold hold{std::move(description), {std::move(holds), {}, {}, {}}, deadline};
  for (const Hold& storage : hold.held.holds) {
    if (!storage->is_borrowed()) hold.devices.insert(storage->spec().device);
  }
  state_.all.emplace(peer, std::move(hold));
}

void GpuGraceHolds::advance(Time now) {
  std::erase_if(state_.all, [now](const auto& entry) { return entry.second.deadline <= now; });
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

void GpuGraceHolds::save(Saver& saver) const {
  if (!saver.is_upgrade()) return;
  const auto& [all] = state_;
  for (const auto& [peer, hold] : all) {
    // The storages give `devices` again.
    const auto& [description, held, deadline, devices] = hold;
    journal::Record record;
    journal::GraceHold& saved = *record.mutable_grace_hold();
    saved.set_peer(peer);
    saved.set_description(description);
    for (const Hold& storage : held.holds) proto::append_storage(*saved.mutable_storages(), storage->spec());
    saved.set_deadline_ns(nanoseconds_of(deadline));
    saver.write(record);
  }
}

void GpuGraceHolds::restore(Restorer& restorer) {
  for (const journal::Record& record : restorer.handed_over(journal::Record::kGraceHold)) {
    const journal::GraceHold& saved = record.grace_hold();
    add(saved.peer(), saved.description(), restorer.storages_in(saved.storages()),
        Time(std::chrono::nanoseconds(saved.deadline_ns())));
  }
}

}  // namespace tensorbus::core
