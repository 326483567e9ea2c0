#include "daemon/core/gpu_grace_holds.h"

#include <algorithm>

namespace tensorbus::core {

void GpuGraceHolds::add(PeerId peer, std::string description, std::vector<Hold> holds, Time deadline) {
  if (holds.empty()) return;
  GraceHold hold{std::move(description), {std::move(holds), {}, {}, {}}, deadline};
  for (const Hold& storage : hold.held.holds) {
    if (!storage->is_borrowed()) hold.devices.insert(storage->spec().device);
  }
  all_.emplace(peer, std::move(hold));
}

void GpuGraceHolds::advance(Time now) {
  std::erase_if(all_, [now](const auto& entry) { return entry.second.deadline <= now; });
}

std::optional<Time> GpuGraceHolds::next_deadline() const {
  std::optional<Time> first;
  for (const auto& [peer, hold] : all_) first = std::min(first.value_or(Time::max()), hold.deadline);
  return first;
}

std::set<DeviceId> GpuGraceHolds::devices() const {
  std::set<DeviceId> devices;
  for (const auto& [peer, hold] : all_) devices.insert(hold.devices.begin(), hold.devices.end());
  return devices;
}

void GpuGraceHolds::visit(const BundleVisitor& visitor) const {
  for (const auto& [peer, hold] : all_) visitor(hold.description + " (ending)", hold.held);
}

}  // namespace tensorbus::core
