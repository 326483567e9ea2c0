// A value that arrives while the broker is stopped has taken a lane.
#include <poll.h>

#include <csignal>
#include <future>
#include <random>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

// Enough values for a sender to get its lane, and a receiver its seat, with default settings.
constexpr int warm_up_values = 100;

class Lanes : public BusTest {
 protected:
  Lanes() : BusTest({.lanes = "as by default"}) {}

  void warm_up(Channel& channel) {
    for (int sent = 0; sent < warm_up_values; ++sent) {
      channel.send(counting(bus, 64));
      channel.recv();
    }
    bus.stats();
  }

  // Sends what comes on one channel to another.
  static Child start_relay(const std::string& from, const std::string& to) {
    Child relay = Child::spawn([](Link& parent) {
      Bus own = connect();
      const std::string source = parent.hear();
      Channel target = own.channel(parent.hear());
      for (const Value& value : own.channel(source)) target.send(value);
    });
    relay.say(from);
    relay.say(to);
    return relay;
  }

  void warm_up(Channel& first, Channel& last) {
    for (int sent = 0; sent < 2 * warm_up_values; ++sent) {
      first.send(counting(bus, 64));
      last.recv(patience);
    }
  }
};

TEST_F(Lanes, TensorsPassBetweenProcessesWhileTheBrokerIsStopped) {
  const Child relay = start_relay("there", "back");
  Channel there = bus.channel("there");
  Channel back = bus.channel("back");
  warm_up(there, back);
  broker.stop();
  for (std::int64_t number = 0; number < 100; ++number) {
    const Tensor sent = counting(bus, 64, number);
    there.send(Dict{{"number", number}, {"tensor", sent}});
    const Value answer = back.recv(patience);
    EXPECT_EQ(answer.at("number").integer(), number);
    EXPECT_EQ(answer.at("tensor").tensor().storage(), sent.storage());
  }
  broker.resume();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Lanes, AnEmptyChannelSaysSoWithoutTheBroker) {
  Channel jobs = bus.channel("jobs");
  warm_up(jobs);
  broker.stop();
  EXPECT_FALSE(jobs.try_recv());
  EXPECT_FAILS(jobs.recv(1ms), timeout, "nothing came");
  broker.resume();
}

TEST_F(Lanes, ATensorThatIsPassedOnUnseenKeepsItsBytesThoughAllItsHoldersGo) {
  std::vector<Child> relays;
  relays.push_back(start_relay("first", "second"));
  relays.push_back(start_relay("second", "third"));
  Channel first = bus.channel("first");
  Channel third = bus.channel("third");
  warm_up(first, third);
  Channel kept = bus.channel("kept");
  warm_up(kept);
  broker.stop();
  for (std::int64_t number = 0; number < 20; ++number) {
    first.send(counting(bus, 64, number));
    kept.send(third.recv(patience));
  }
  for (Child& relay : relays) relay.kill();
  broker.resume();
  scribble(bus, 64);
  for (std::int64_t number = 0; number < 20; ++number)
    EXPECT_TRUE(counts_from(kept.recv(no_wait).tensor(), number));
  EXPECT_TRUE(storages_become(0));
  EXPECT_EQ(broker.log(), "");
}

TEST_F(Lanes, WhatAKilledSenderHadSentArrivesAndIsFreed) {
  Channel jobs = bus.channel("jobs");
  Child sender = Child::spawn([](Link& parent) {
    Bus own = connect();
    Channel channel = own.channel("jobs");
    while (true) {
      channel.send(counting(own, 4096, parent.hear_number()));
      parent.say();
    }
  });
  const auto send = [&](std::int64_t number) {
    sender.say(number);
    sender.hear();
  };
  for (int number = 0; number < warm_up_values; ++number, jobs.recv(patience)) send(number);
  broker.stop();
  for (int number = 0; number < 50; ++number) send(number);
  const Tensor early = jobs.recv(patience).tensor();
  sender.kill();
  broker.resume();
  EXPECT_TRUE(eventually([&] { return bus.stats().clients == 1; }));
  EXPECT_TRUE(counts_from(early, 0));
  for (int number = 1; number < 50; ++number) EXPECT_TRUE(counts_from(jobs.recv(no_wait).tensor(), number));
  EXPECT_TRUE(storages_become(1));
}

TEST_F(Lanes, ValuesKeepTheirOrderAmongThoseThatNeedTheSocket) {
  constexpr std::int64_t count = 6000;
  Channel jobs = bus.channel("jobs", 16);
  const Child sender = Child::spawn([](Link& /*parent*/) {
    Bus own = connect();
    std::array handles{own.channel("jobs"), own.channel("jobs")};
    std::mt19937 random(1);
    for (std::int64_t number = 0; number < count; ++number) {
      const std::array<Value, 4> loads{own.empty({4}, DType::int8, Device::meta()),
                                       own.empty({0}, DType::int8), std::string(random() % 50'000, 'x'),
                                       counting(own, 64, number)};
      handles.at(random() % 2).send(List{number, loads.at(std::min<std::size_t>(random() % 200, 3))});
    }
  });
  for (std::int64_t number = 0; number < count;) {
    for (const Value& job : jobs.recv_many(static_cast<std::size_t>(1 + number % 7), patience))
      ASSERT_EQ(job.at(0).integer(), number++);
  }
}

TEST_F(Lanes, TheCapacityIsExactOnEitherPath) {
  Channel jobs = bus.channel("jobs", 5);
  warm_up(jobs);
  for (int number = 0; number < 5; ++number) jobs.send(number, no_wait);
  EXPECT_FAILS(jobs.send(5, no_wait), timeout, "is full");
  EXPECT_FAILS(jobs.send(5, 1ms), timeout, "is full");
  EXPECT_FAILS(jobs.wait_for_room(no_wait), timeout, "is full");
  EXPECT_FAILS(jobs.send(bus.empty({0}, DType::int8), no_wait), timeout, "is full");
  EXPECT_FAILS(bus.channel("jobs").send(5, no_wait), timeout, "is full");
  const WaitingThread sender(bus, [&] { jobs.send(5); });
  for (int number = 0; number <= 5; ++number) EXPECT_EQ(jobs.recv(patience).integer(), number);
}

TEST_F(Lanes, ABacklogMayOutgrowTheBoard) {
  Channel jobs = bus.channel("jobs", 10'000);
  warm_up(jobs);
  for (std::int64_t number = 0; number < 10'000; ++number)
    jobs.send(List{number, std::string(static_cast<std::size_t>(number % 300), 'x')}, no_wait);
  EXPECT_FAILS(jobs.send(0, no_wait), timeout, "is full");
  for (std::int64_t number = 0; number < 10'000; ++number)
    ASSERT_EQ(jobs.recv(no_wait).at(0).integer(), number);
}

TEST_F(Lanes, TryRecvFindsWhatCameByTheSocket) {
  Channel jobs = bus.channel("jobs");
  const Child newcomer = Child::spawn([](Link& parent) {
    Bus own = connect();
    for (std::int64_t number = parent.hear_number();; number = parent.hear_number()) {
      Channel channel = own.channel("jobs");
      channel.send(number);
      parent.say();
      parent.hear();
    }
  });
  warm_up(jobs);
  for (std::int64_t number = 0; number < 300; ++number) {
    newcomer.say(number);
    newcomer.hear();
    ASSERT_EQ(jobs.try_recv().value_or(-1).integer(), number);
    newcomer.say();
    jobs.send(0);
    jobs.recv(no_wait);
  }
}

TEST_F(Lanes, WhatIsPutBackComesFirst) {
  Channel jobs = bus.channel("jobs");
  Channel other = bus.channel("jobs");
  for (int round = 0; round < 20; ++round) {
    warm_up(jobs);
    warm_up(other);
    for (int number = 0; number < 3; ++number) jobs.send(counting(bus, 64, number));
    jobs.put_back(jobs.recv_many(2, no_wait));
    for (int number = 0; number < 3; ++number) ASSERT_TRUE(counts_from(other.recv(no_wait).tensor(), number));
  }
}

TEST_F(Lanes, AReceiverThatWaitsAtTheBrokerOrInPollGetsALanesValue) {
  Channel jobs = bus.channel("jobs");
  warm_up(jobs);
  const Child newcomer = Child::spawn([](Link& parent) {
    Channel channel = connect().channel("jobs");
    parent.say();
    parent.say(channel.recv().integer());
  });
  newcomer.hear();
  await_waiting(bus, newcomer.pid());
  jobs.send(1);
  EXPECT_EQ(newcomer.hear_number(), 1);

  pollfd watched{jobs.native_handle(), POLLIN, 0};
  for (int number = 0; number < 10; ++number) {
    EXPECT_FALSE(jobs.try_recv());
    jobs.send(number);
    ASSERT_EQ(poll(&watched, 1, 30'000), 1);
    EXPECT_EQ(jobs.recv(no_wait).integer(), number);
  }
}

TEST_F(Lanes, AWaitEndsWithItsHandleItsChannelOrItsBroker) {
  const auto expect_end = [&](const std::string& name, ErrorCode code,
                              const std::function<void(Channel&)>& end) {
    Channel empty = bus.channel(name + " empty");
    Channel full = bus.channel(name + " full", 1);
    warm_up(empty);
    warm_up(full);
    full.send(0);
    const WaitingThread receiver(bus, [&] { EXPECT_TRUE(fails([&] { empty.recv(); }, code, "")); });
    const WaitingThread sender(bus, [&] { EXPECT_TRUE(fails([&] { full.send(1); }, code, "")); });
    end(empty);
    end(full);
  };
  expect_end("closed", ErrorCode::closed, [](Channel& channel) { channel.close(); });
  expect_end("finished", ErrorCode::closed, [](Channel& channel) { channel.finish(); });
  expect_end("killed", ErrorCode::broker_lost, [&](Channel& /*channel*/) {
    if (broker.keeper().pid() != 0) broker.kill();
  });
}

TEST_F(Lanes, ValuesOnABoardOutliveACrashAndAnUpgrade) {
  Channel jobs = bus.channel("jobs");
  for (const auto restart : {&Broker::crash, &Broker::upgrade}) {
    warm_up(jobs);
    for (int number = 0; number < 10; ++number) jobs.send(counting(bus, 64, number));
    bus.stats();
    broker.stop();
    for (int number = 10; number < 20; ++number) jobs.send(counting(bus, 64, number));
    std::vector<Value> received = jobs.recv_many(5, no_wait);
    if (restart == &Broker::upgrade) broker.resume();
    (broker.*restart)();
    scribble(bus, 64);
    while (std::optional<Value> value = jobs.try_recv()) received.push_back(*value);
    ASSERT_EQ(received.size(), 20);
    for (std::int64_t number = 0; const Value& value : received)
      EXPECT_TRUE(counts_from(value.tensor(), number++));
  }
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Lanes, AForkedChildHasWhatItsParentTookAndASeatOfItsOwn) {
  Channel jobs = bus.channel("jobs");
  warm_up(jobs);
  jobs.send(counting(bus, 64, 7));
  Value taken = jobs.recv(no_wait);
  Child child = Child::fork([&](Link& parent) {
    parent.hear();
    for (int number = 0; number < 1000; ++number) jobs.send(counting(bus, 64, number));
    EXPECT_TRUE(counts_from(taken.tensor(), 7));
  });
  taken = {};
  scribble(bus, 64);
  child.say();
  for (int number = 0; number < 1000; ++number)
    ASSERT_TRUE(counts_from(jobs.recv(patience).tensor(), number));
  EXPECT_EQ(child.wait(), 0);
  EXPECT_TRUE(storages_become(0));
  EXPECT_EQ(broker.log(), "");
}

TEST_F(Lanes, ManySendersAndReceiversShareTheValuesOut) {
  constexpr std::int64_t each = 5000;
  Channel jobs = bus.channel("jobs", 8);
  std::vector<Child> senders;
  for (std::int64_t sender = 0; sender < 4; ++sender) {
    senders.push_back(Child::spawn([](Link& parent) {
      Bus own = connect();
      Channel channel = own.channel("jobs");
      const std::int64_t first = parent.hear_number();
      for (std::int64_t number = first; number < first + each; ++number)
        channel.send(counting(own, 64, number));
    }));
    senders.back().say(sender * each);
  }
  const auto receive_all = [&] {
    std::vector<std::int64_t> numbers;
    std::array<std::int64_t, 4> last{-1, -1, -1, -1};
    for (const Value& job : jobs) {
      const std::int64_t number = numbers.emplace_back(*job.tensor().data<const std::int64_t>());
      EXPECT_TRUE(counts_from(job.tensor(), number));
      EXPECT_LT(std::exchange(last.at(static_cast<std::size_t>(number / each)), number), number);
    }
    return numbers;
  };
  std::array<std::future<std::vector<std::int64_t>>, 4> receivers;
  for (auto& receiver : receivers) receiver = std::async(std::launch::async, receive_all);
  for (Child& sender : senders) EXPECT_EQ(sender.wait(), 0);
  jobs.finish();
  std::multiset<std::int64_t> all;
  for (auto& receiver : receivers) std::ranges::copy(receiver.get(), std::inserter(all, all.end()));
  EXPECT_EQ(all.size(), 4 * each);
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), 4 * each);
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Lanes, AnIdleBoardGoesAndItsValuesStay) {
  Channel jobs = bus.channel("jobs");
  const auto mappings = [](pid_t pid) {
    return mappings_of(pid, "board").size() + mappings_of(pid, "lane").size();
  };
  warm_up(jobs);
  jobs.send(1);
  EXPECT_EQ(std::pair(mappings(getpid()), mappings(broker.pid())), std::pair(3UL, 2UL));
  EXPECT_TRUE(eventually([&] { return mappings(getpid()) + mappings(broker.pid()) == 0; }));
  EXPECT_EQ(jobs.recv(no_wait).integer(), 1);
}

}  // namespace
}  // namespace tensorbus::testing
