#include "bench/streams.h"

#include <algorithm>

#include <fmt/format.h>

namespace tensorbus::bench {
namespace {

using testing::Child;
using testing::Link;

// For each sender, and each receiver.
constexpr std::int64_t messages_in_a_sample = 2048;
constexpr std::size_t samples_in_a_turn = 4;

void produce(Link& parent) {
  Bus bus = connect();
  Channel stream = bus.channel(parent.hear());
  const pid_t self = getpid();
  for (std::int64_t sent = 0;; parent.say()) {
    for (std::int64_t left = parent.hear_number(); left > 0; --left) {
      const Tensor tensor = bus.empty({512}, DType::int64);
      tensor.data<std::int64_t>()[0] = self;
      tensor.data<std::int64_t>()[1] = ++sent;
      stream.send(tensor);
    }
  }
}

void consume(Link& parent) {
  Channel stream = connect().channel(parent.hear());
  for (std::map<std::int64_t, std::int64_t> last_of_sender;; parent.say()) {
    for (std::int64_t left = parent.hear_number(); left > 0; --left) {
      const Value value = stream.recv();
      const auto* numbers = value.tensor().data<const std::int64_t>();
      if (std::exchange(last_of_sender[numbers[0]], numbers[1]) >= numbers[1])
        throw std::runtime_error("a message is wrong");
    }
  }
}

}  // namespace

Stream::Stream(const testing::Broker& broker, std::size_t capacity, std::size_t senders_and_receivers)
    : channel_(broker.connect().channel(fmt::format("{} of {}", senders_and_receivers, capacity), capacity)),
      processes_{broker.pid()} {
  broker.make_current();
  while (workers_.size() < 2 * senders_and_receivers) {
    workers_.push_back(Child::spawn(workers_.size() % 2 == 0 ? produce : consume));
    workers_.back().say(fmt::format("{} of {}", senders_and_receivers, capacity));
    processes_.push_back(workers_.back().pid());
  }
}

Contender Stream::contender(std::string name) const {
  const auto cpu = std::make_shared<Samples>();
  const auto run = [this] {
    for (const Child& worker : workers_) worker.say(messages_in_a_sample);
    for (const Child& worker : workers_) worker.hear();
  };
  const auto take_turn = [this, cpu, run] {
    const std::int64_t messages = messages_in_a_sample * std::ssize(workers_) / 2;
    const Duration cpu_before = cpu_time_of(processes_);
    Samples samples(samples_in_a_turn);
    for (Duration& sample : samples) sample = time_of(run) / messages;
    cpu->push_back((cpu_time_of(processes_) - cpu_before) / (messages * std::ssize(samples)));
    return samples;
  };
  return {.name = std::move(name), .take_turn = take_turn, .cpu_by_turn = cpu};
}

}  // namespace tensorbus::bench
