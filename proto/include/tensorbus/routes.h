#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tensorbus {

/// The numbers are part of the wire protocol and of the journal, as are those of RouteRole.
enum class RouteKind : std::uint8_t {
  channel,
  topic,
  service,
  inbox,  ///< One caller's queue of a service's answers. No listing has it.
};

/// What a handle is to its route.
enum class RouteRole : std::uint8_t { member, owner, publisher, subscriber, caller, worker };

constexpr std::string_view to_string(RouteKind kind) {
  return std::array{"channel", "topic", "service", "inbox"}.at(static_cast<std::size_t>(kind));
}

constexpr std::string_view to_string(RouteRole role) {
  return std::array{"member", "owner", "publisher", "subscriber", "caller", "worker"}.at(
      static_cast<std::size_t>(role));
}

}  // namespace tensorbus
