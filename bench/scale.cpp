// Many storages, and many clients that do nothing.
#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include "bench/measure.h"
#include "tests/support/broker.h"
#include "tests/support/child.h"
#include "tests/support/proc.h"

namespace tensorbus::bench {
namespace {

using namespace std::chrono_literals;
using testing::Child;
using testing::Link;

constexpr int descriptor_limit = 256;

// Both sides keep every storage.
void make_storages(Link& parent) {
  testing::limit_descriptors(descriptor_limit);
  Bus bus = connect();
  Channel channel = bus.channel("storages", 1024);
  parent.say();
  std::vector<Tensor> kept;
  for (std::int64_t left = parent.hear_number(); left > 0; --left) {
    channel.send(kept.emplace_back(bus.zeros({256}, DType::uint8)));
  }
  parent.say_and_hang();
}

void keep_storages(Link& parent) {
  testing::limit_descriptors(descriptor_limit);
  Channel channel = connect().channel("storages", 1024);
  parent.say();
  std::vector<Tensor> kept;
  for (const std::int64_t count = parent.hear_number(); std::ssize(kept) < count;) {
    for (const Value& value : channel.recv_many(1024)) kept.push_back(value.tensor());
  }
  parent.say_and_hang();
}

struct Footprint {
  std::uint64_t broker_bytes_each = 0;
  std::size_t descriptors = 0;
};

Samples share_storages(std::int64_t count, Footprint& most) {
  const testing::Broker broker({.descriptor_limit = descriptor_limit});
  broker.make_current();
  const Child maker = Child::spawn(make_storages);
  const Child keeper = Child::spawn(keep_storages);
  maker.hear();
  keeper.hear();
  const std::uint64_t before = testing::private_memory_bytes(broker.pid());
  const Duration time = time_of([&] {
    keeper.say(count);
    maker.say(count);
    maker.hear();
    keeper.hear();
  });
  const std::uint64_t growth = testing::private_memory_bytes(broker.pid()) - before;
  most.broker_bytes_each = std::max(most.broker_bytes_each, growth / static_cast<std::uint64_t>(count));
  for (const pid_t pid : {broker.pid(), maker.pid(), keeper.pid()}) {
    most.descriptors = std::max(most.descriptors, testing::open_descriptors(pid));
  }
  return {time};
}

void wait_for_ever(Link& parent) {
  Channel channel = connect().channel("silent");
  parent.say();
  channel.recv();
}

}  // namespace

void many_storages() {
  Footprint of_few;
  Footprint of_many;
  Contender few{"Make, send and keep 20,000 storages of 256 bytes",
                [&] { return share_storages(20'000, of_few); }};
  Contender many{"The same with 200,000", [&] { return share_storages(200'000, of_many); }};
  interleave({&few, &many}, 15);
  print_baseline(few);
  print_row(many, few, 12);
  print_figure("Broker memory for each of the 200,000", fmt::format("{} B", of_many.broker_bytes_each),
               "≤ 512", of_many.broker_bytes_each <= 512);
  print_figure("Most descriptors in the broker or a client", std::to_string(of_many.descriptors), "< 256",
               of_many.descriptors < descriptor_limit);
}

void idling() {
  constexpr std::size_t clients = 100;
  testing::Broker broker;
  broker.make_current();
  std::vector<Child> waiters;
  while (waiters.size() < clients) waiters.emplace_back(Child::spawn(wait_for_ever)).hear();
  const auto used = [&] {
    Duration time = testing::cpu_use(broker.pid()).time + testing::cpu_use(broker.keeper().pid()).time;
    for (const Child& waiter : waiters) time += testing::cpu_use(waiter.pid()).time;
    return time;
  };
  std::this_thread::sleep_for(1s);
  const Duration before = used();
  std::this_thread::sleep_for(5s);
  const Duration spent = used() - before;
  print_figure("CPU time of the broker and 100 waiting clients, in 5 s", fmt::format("{} µs", spent / 1us),
               "< 1 ms", spent < 1ms);
}

}  // namespace tensorbus::bench
