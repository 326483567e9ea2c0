#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <optional>
#include <thread>

namespace tensorbus::testing {

// Traces a keeper's brokers, the present one and its successors, and kills them at chosen moments.
class Saboteur {
 public:
  // It is asked as a broker enters a system call, and again as it leaves that. It answers how many more
  // instructions the broker may run, or nothing to let it live.
  using Plan = std::function<std::optional<unsigned>(long system_call)>;

  Saboteur(pid_t keeper, pid_t broker, Plan plan);
  Saboteur(const Saboteur&) = delete;
  Saboteur& operator=(const Saboteur&) = delete;
  ~Saboteur();

  [[nodiscard]] unsigned kills() const { return kills_; }

 private:
  void trace(const std::stop_token& stop);
  // Lets a broker that has stopped go on, or kills it.
  void steer(pid_t broker, int status);

  pid_t keeper_;
  Plan plan_;
  long system_call_ = -1;
  std::optional<unsigned> instructions_left_;
  std::atomic<unsigned> kills_ = 0;
  std::jthread tracer_;
};

}  // namespace tensorbus::testing
