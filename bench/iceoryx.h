#pragma once

#include "bench/measure.h"
#include "tests/support/child.h"

namespace tensorbus::bench {

// Round trips of a 4 KiB sample between two iceoryx processes. Its daemon has fixed paths, so all three run
// in a mount namespace of their own.
class Iceoryx {
 public:
  Iceoryx();

  // Empty if it runs.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  [[nodiscard]] Samples take_turn(bool polling, int round_trips) const;

 private:
  testing::Child driver_;
  std::string obstacle_;
};

}  // namespace tensorbus::bench
