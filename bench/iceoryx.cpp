#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>

#include <array>
#include <csignal>

#include <iceoryx_hoofs/log/logmanager.hpp>
#include <iceoryx_posh/popo/publisher.hpp>
#include <iceoryx_posh/popo/subscriber.hpp>
#include <iceoryx_posh/popo/wait_set.hpp>
#include <iceoryx_posh/runtime/posh_runtime.hpp>

#include "base/errors.h"
#include "bench/round_trips.h"

namespace tensorbus::bench {
namespace {

using testing::Child;
using testing::Link;

struct Sample {
  Sample() {}  // NOLINT(modernize-use-equals-default): a loan must not clear the payload.

  Message message;
  std::array<char, 4096 - sizeof(Message)> payload;
};

class IceoryxPort final : public Port {
 public:
  IceoryxPort(const iox::capro::IdString_t& out, const iox::capro::IdString_t& in)
      : publisher_({"bench", "round-trip", out}, {.historyCapacity = 1}),
        subscriber_({"bench", "round-trip", in}, {.historyRequest = 1}) {}

  void send(Message message) override {
    auto sample = publisher_.loan();
    sample.value()->message = message;
    sample.value().publish();
  }

  // A polling subscriber has no wait set, so that its publisher has nobody to notify.
  Message receive(bool polling) override {
    if (polling) waiter_.reset();
    if (!polling && !waiter_ &&
        waiter_.emplace().attachState(subscriber_, iox::popo::SubscriberState::HAS_DATA).has_error()) {
      throw std::runtime_error("cannot attach an iceoryx subscriber");
    }
    while (true) {
      if (auto sample = subscriber_.take(); !sample.has_error()) return sample.value()->message;
      if (waiter_) waiter_->wait();
    }
  }

 private:
  iox::popo::Publisher<Sample> publisher_;
  iox::popo::Subscriber<Sample> subscriber_;
  std::optional<iox::popo::WaitSet<>> waiter_;
};

void join(const iox::RuntimeName_t& name) {
  iox::log::LogManager::GetLogManager().SetDefaultLogLevel(iox::log::LogLevel::kError,
                                                           iox::log::LogLevelOutput::kHideLogLevel);
  iox::runtime::PoshRuntime::initRuntime(name);
}

void isolate() {
  const uid_t user = geteuid();
  const gid_t group = getegid();
  if (unshare(user == 0 ? CLONE_NEWNS : CLONE_NEWNS | CLONE_NEWUSER) != 0) {
    throw base::system_failure("make a mount namespace");
  }
  if (user != 0) {
    testing::write_file("/proc/self/setgroups", "deny");
    testing::write_file("/proc/self/uid_map", fmt::format("0 {} 1", user));
    testing::write_file("/proc/self/gid_map", fmt::format("0 {} 1", group));
  }
  if (mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
      mount("tmpfs", "/tmp", "tmpfs", 0, nullptr) != 0 ||
      mount("tmpfs", "/dev/shm", "tmpfs", 0, nullptr) != 0) {
    throw base::system_failure("mount private folders");
  }
}

void echo_samples(Link& /*driver*/) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  join("echo");
  IceoryxPort port("pong", "ping");
  answer_all(port);
}

}  // namespace

void drive_iceoryx(Link& parent) {
  try {
    isolate();
  } catch (const Error& obstacle) {
    return parent.say(obstacle.what());
  }
  const base::Fd silence(open("/dev/null", O_WRONLY | O_CLOEXEC));
  const testing::Process daemon({"iox-roudi", "--log-level=off", "--monitoring-mode=off"},
                                {{STDOUT_FILENO, silence.get()}, {STDERR_FILENO, silence.get()}});
  const Child partner = Child::fork(echo_samples);
  join("driver");
  IceoryxPort port("ping", "pong");
  drive_turns(parent, port, {partner.pid(), daemon.pid()});
}

}  // namespace tensorbus::bench
