#pragma once

#include <ranges>
#include <vector>

#include "daemon/core/outbox.h"

// For ordered maps whose keys are a peer and one more field: a peer's entries lie side by side.
namespace tensorbus::core {

template <typename Map>
auto of_peer(Map& map, PeerId peer) {
  return std::ranges::subrange(map.lower_bound({peer, {}}), map.lower_bound({peer + 1, {}}));
}

// A copy, for a loop that erases.
template <typename Map>
std::vector<typename Map::key_type> keys_of_peer(const Map& map, PeerId peer) {
  std::vector<typename Map::key_type> keys;
  for (const auto& entry : of_peer(map, peer)) keys.push_back(entry.first);
  return keys;
}

}  // namespace tensorbus::core
