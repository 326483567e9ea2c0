#pragma once

#include <functional>
#include <vector>

#include "bench/measure.h"

// Round trips between a driver process and its partner, timed in the same way for every transport. Each
// message is a new 4 KiB buffer with a number, which its receiver checks.
namespace tensorbus::bench {

enum class Way : std::uint8_t { blocking, paced, polling, on_one_core };

struct Message {
  std::int64_t number;
  bool poll_for_next;
};

class Port {
 public:
  virtual ~Port() = default;
  virtual void send(Message message) = 0;
  virtual Message receive(bool polling) = 0;
};

// For the partner.
[[noreturn]] void answer_all(Port& port);
// For the driver. `others` are the processes that work for it.
[[noreturn]] void drive_turns(testing::Link& parent, Port& port, std::vector<pid_t> others);

class Driver {
 public:
  // The body says why it cannot run, or else calls drive_turns().
  explicit Driver(testing::Child::Body body, std::optional<pid_t> broker = std::nullopt);

  // Empty if it runs.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  [[nodiscard]] Contender contender(std::string name, Way way) const;

 private:
  testing::Child child_;
  std::string obstacle_;
};

// The bodies.
void drive_futex(testing::Link& parent);
// It uses the current broker, and hears its pid.
void drive_channels(testing::Link& parent);
// Its daemon has fixed paths, so it runs in a mount namespace of its own.
void drive_iceoryx(testing::Link& parent);

}  // namespace tensorbus::bench
