#include "tests/support/saboteur.h"

#include <sys/ptrace.h>
#include <sys/wait.h>

#include <csignal>
#include <future>

#include "base/errors.h"

namespace tensorbus::testing {
namespace {

constexpr int system_call_stop = SIGTRAP | 0x80;

// The one that a stop has kept from its process, or 0.
long withheld_signal(int status) {
  const int signal = WSTOPSIG(status);
  return status >> 16 != 0 || signal == SIGTRAP || signal == system_call_stop ? 0 : signal;
}

}  // namespace

Saboteur::Saboteur(pid_t keeper, pid_t broker, Plan plan) : keeper_(keeper), plan_(std::move(plan)) {
  std::promise<int> attached;
  std::future<int> failure = attached.get_future();
  // Only the thread that attaches can trace, and its end lets all go.
  tracer_ = std::jthread([this, broker, attached = std::move(attached)](const std::stop_token& stop) mutable {
    constexpr long options = PTRACE_O_TRACESYSGOOD;
    const bool traces = ptrace(PTRACE_SEIZE, keeper_, 0L, options | PTRACE_O_TRACEFORK) == 0 &&
                        ptrace(PTRACE_SEIZE, broker, 0L, options) == 0 &&
                        ptrace(PTRACE_INTERRUPT, broker, 0L, 0L) == 0;
    attached.set_value(traces ? 0 : errno);
    if (traces) trace(stop);
  });
  if (const int code = failure.get()) throw base::system_failure("trace the broker", code);
}

Saboteur::~Saboteur() {
  tracer_.request_stop();
  kill(keeper_, SIGWINCH);  // The keeper ignores it, but it wakes the tracer.
}

void Saboteur::trace(const std::stop_token& stop) {
  int status = 0;
  for (pid_t process = 0;
       !stop.stop_requested() && (process = waitpid(-1, &status, __WALL | __WNOTHREAD)) > 0;) {
    if (!WIFSTOPPED(status)) continue;
    if (process == keeper_) {
      ptrace(PTRACE_CONT, process, 0L, withheld_signal(status));
    } else {
      steer(process, status);
    }
  }
}

void Saboteur::steer(pid_t broker, int status) {
  if (WSTOPSIG(status) == system_call_stop) {
    __ptrace_syscall_info call{};
    ptrace(PTRACE_GET_SYSCALL_INFO, broker, sizeof call, &call);
    if (call.op == PTRACE_SYSCALL_INFO_ENTRY) system_call_ = static_cast<long>(call.entry.nr);
    instructions_left_ = plan_(system_call_);
  }
  if (!instructions_left_) {
    ptrace(PTRACE_SYSCALL, broker, 0L, withheld_signal(status));
  } else if ((*instructions_left_)-- > 0) {
    ptrace(PTRACE_SINGLESTEP, broker, 0L, withheld_signal(status));
  } else {
    instructions_left_.reset();
    ++kills_;
    kill(broker, SIGKILL);
  }
}

}  // namespace tensorbus::testing
