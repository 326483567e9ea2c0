#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "client/src/link/event_flag.h"
#include "proto/ids.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

struct BusState;

// This process's side of one handle to a channel or a topic. The connection's lock guards what can change.
struct Endpoint {
  proto::HandleId id;
  wire::Open::Role role;
  std::string name;
  const BusState* opener;
  bool drops_oldest = false;

  std::uint64_t capacity = 0;
  std::uint64_t serial = 0;
  bool opened = false;  // The broker has the handle.
  bool closed = false;
  // The broker hears of a close only when this is 0, so that a value on its way can still be given back.
  std::size_t calls_in_flight = 0;

  std::uint64_t sent = 0;
  std::uint64_t limit = 0;
  std::uint64_t dropped = 0;
  std::uint64_t dropped_before_crash = 0;
  bool must_report_crash = false;
  std::optional<Error> late_refusal{};
  std::optional<EventFlag> readable{};
};

}  // namespace tensorbus::detail
