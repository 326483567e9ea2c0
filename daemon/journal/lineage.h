#pragma once

#include "daemon/core/outbox.h"

namespace tensorbus::journal {

// What the brokers that follow each other at one store have in common.
struct Lineage {
  std::uint64_t first_broker_id = proto::random_word();
  std::uint64_t crashes = 0;
  core::PeerId last_peer = 0;

  [[nodiscard]] std::uint64_t broker_id() const { return first_broker_id + crashes; }
  [[nodiscard]] bool had_before_a_crash(std::uint64_t id) const { return id - first_broker_id < crashes; }
};

}  // namespace tensorbus::journal
