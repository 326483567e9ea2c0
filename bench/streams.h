#pragma once

#include <vector>

#include <tensorbus/bus.h>

#include "bench/measure.h"
#include "tests/support/broker.h"

namespace tensorbus::bench {

// Senders put new 4 KiB tensors into one channel as fast as it takes them, and receivers check each.
class Stream {
 public:
  Stream(const testing::Broker& broker, std::size_t capacity, std::size_t senders_and_receivers = 1);

  // A sample is the time for one message, over a run of them.
  [[nodiscard]] Contender contender(std::string name) const;

 private:
  Channel channel_;  // It sets the capacity.
  std::vector<testing::Child> workers_;
  std::vector<pid_t> processes_;
};

}  // namespace tensorbus::bench
