#include "daemon/core/departures.h"

#include <algorithm>

namespace tensorbus::core {

void Departures::add(PeerId peer, std::string description, std::vector<Hold> holds, Time deadline) {
  if (holds.empty()) return;
  Departure departure{std::move(description), {std::move(holds), {}, {}, {}}, deadline};
  for (const Hold& storage : departure.held.holds) {
    if (!storage->is_borrowed()) departure.devices.insert(storage->spec().device);
  }
  all_.emplace(peer, std::move(departure));
}

void Departures::advance(Time now) {
  std::erase_if(all_, [now](const auto& entry) { return entry.second.deadline <= now; });
}

std::optional<Time> Departures::next_deadline() const {
  std::optional<Time> first;
  for (const auto& [peer, departure] : all_)
    first = std::min(first.value_or(Time::max()), departure.deadline);
  return first;
}

std::set<DeviceId> Departures::devices() const {
  std::set<DeviceId> devices;
  for (const auto& [peer, departure] : all_)
    devices.insert(departure.devices.begin(), departure.devices.end());
  return devices;
}

void Departures::visit(const BundleVisitor& visitor) const {
  for (const auto& [peer, departure] : all_) visitor(departure.description + " (ending)", departure.held);
}

}  // namespace tensorbus::core
