#include "bench/round_trips.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include <tensorbus/tensorbus.h>

#include "base/errors.h"
#include "proto/board.h"

namespace tensorbus::bench {
namespace {

using testing::Child;
using testing::Link;

void set_cores(const std::vector<pid_t>& processes, const cpu_set_t& cores) {
  for (const pid_t process : processes) {
    for (const auto& thread : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", process)))
      sched_setaffinity(std::stoi(thread.path().filename()), sizeof cores, &cores);
  }
}

// The least that a receiver which sleeps can cost.
class FutexPort final : public Port {
 public:
  struct Box {
    proto::Bell bell;
    std::atomic<std::int64_t> number;
  };

  FutexPort(Box& out, Box& in) : out_(out), in_(in) {}

  void send(Message message) override {
    out_.number = message.number;
    out_.bell.ring(1);
  }

  Message receive(bool /*polling*/) override {
    const auto has_come = [this] { return in_.number != last_; };
    while (!has_come())
      in_.bell.sleep(in_.bell.rings(), std::chrono::steady_clock::time_point::max(), has_come);
    return {last_ = in_.number, false};
  }

 private:
  Box& out_;
  Box& in_;
  std::int64_t last_ = 0;
};

class ChannelPort final : public Port {
 public:
  ChannelPort(const char* out, const char* in) : out_(bus_.channel(out)), in_(bus_.channel(in)) {}

  void send(Message message) override {
    const Tensor tensor = bus_.empty({4096}, DType::uint8);
    *static_cast<Message*>(tensor.data<void>()) = message;
    out_.send(tensor);
  }

  Message receive(bool polling) override {
    std::optional<Value> value;
    while (!value) value = polling ? in_.try_recv() : in_.recv();
    return *static_cast<const Message*>(value->tensor().data<const void>());
  }

 private:
  Bus bus_ = connect();
  Channel out_;
  Channel in_;
};

void answer_on_channels(Link& /*driver*/) {
  ChannelPort port("back", "there");
  answer_all(port);
}

}  // namespace

void answer_all(Port& port) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (Message message{0, false};; port.send(message)) {
    const std::int64_t last = message.number;
    message = port.receive(message.poll_for_next);
    if (message.number != last + 1) throw std::runtime_error("a message is wrong");
  }
}

void drive_turns(Link& parent, Port& port, std::vector<pid_t> others) {
  others.push_back(getpid());
  cpu_set_t all_cores{};
  sched_getaffinity(0, sizeof all_cores, &all_cores);
  cpu_set_t one_core{};
  CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one_core);
  std::int64_t number = 0;
  for (parent.say("");;) {
    const auto way = static_cast<Way>(parent.hear_number());
    const auto round_trip = [&](bool poll_for_next) {
      port.send({++number, poll_for_next});
      if (port.receive(way == Way::polling).number != number) throw std::runtime_error("an answer is wrong");
    };
    set_cores(others, way == Way::on_one_core ? one_core : all_cores);
    // A channel that has been idle starts on the socket.
    for (int warm_up = 0; warm_up < 100; ++warm_up) round_trip(way == Way::polling);
    Samples samples(way == Way::paced ? 50 : 1000);
    const Duration cpu_before = cpu_time_of(others);
    for (Duration& sample : samples) {
      if (way == Way::paced) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      sample = time_of([&] { round_trip(way == Way::polling); });
    }
    round_trip(false);
    parent.say((cpu_time_of(others) - cpu_before).count());
    parent.say(std::ssize(samples));
    for (const Duration sample : samples) parent.say(sample.count());
  }
}

Driver::Driver(Child::Body body, std::optional<pid_t> broker) : child_(Child::spawn(body)) {
  if (broker) child_.say(*broker);
  obstacle_ = child_.hear();
}

Contender Driver::contender(std::string name, Way way) const {
  const auto cpu = std::make_shared<Samples>();
  const auto take_turn = [this, way, cpu] {
    child_.say(static_cast<std::int64_t>(way));
    const Duration used(child_.hear_number());
    Samples samples(static_cast<std::size_t>(child_.hear_number()));
    for (Duration& sample : samples) sample = Duration(child_.hear_number());
    cpu->push_back(used / std::ssize(samples));
    return samples;
  };
  return {.name = std::move(name), .take_turn = take_turn, .cpu_by_turn = cpu};
}

void drive_futex(Link& parent) {
  using Boxes = std::array<FutexPort::Box, 2>;
  void* const shared =
      mmap(nullptr, sizeof(Boxes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw base::system_failure("map a page");
  Boxes& boxes = *static_cast<Boxes*>(shared);
  const Child partner = Child::fork([&](Link& /*driver*/) {
    FutexPort port(boxes[1], boxes[0]);
    answer_all(port);
  });
  FutexPort port(boxes[0], boxes[1]);
  drive_turns(parent, port, {partner.pid()});
}

void drive_channels(Link& parent) {
  const auto broker = static_cast<pid_t>(parent.hear_number());
  const Child partner = Child::spawn(answer_on_channels);
  ChannelPort port("there", "back");
  drive_turns(parent, port, {partner.pid(), broker});
}

}  // namespace tensorbus::bench
