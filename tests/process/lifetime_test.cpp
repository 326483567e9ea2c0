#include <csignal>
#include <cstring>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Lifetime = BusTest;
using NoLeak = BusTest;

void send_a_hundred(Link& parent) {
  Bus bus = connect();
  Channel jobs = bus.channel("jobs", 100);
  for (int job = 0; job < 100; ++job) jobs.send(counting(bus, 4096, job));
  if (parent.hear() == "hang") parent.say_and_hang();
}

TEST_F(Lifetime, SentTensorsOutliveASenderThatExitsOrIsKilled) {
  for (const bool killed : {false, true}) {
    Child sender = Child::spawn(send_a_hundred);
    sender.say(killed ? "hang" : "exit");
    if (killed) sender.hear();
    EXPECT_EQ(killed ? sender.end(SIGKILL) : sender.wait(), killed ? 128 + SIGKILL : 0);
    Channel jobs = bus.channel("jobs");
    for (int job = 0; job < 100; ++job) ASSERT_TRUE(counts_from(jobs.recv(no_wait).tensor(), job));
    EXPECT_EQ(bus.stats().reserved_bytes, 0);
  }
}

TEST_F(Lifetime, WhatAKilledSenderHadWrittenIsReadBeforeItsHoldsGo) {
  Child sender = Child::spawn([](Link& parent) {
    Bus own = connect();
    Channel jobs = own.channel("jobs");
    const Tensor tensor = counting(own, 4096);
    parent.say();
    parent.hear();
    for (int job = 0; job < 50; ++job) jobs.send(tensor);
    parent.say_and_hang();
  });
  sender.hear();
  broker.stop();
  sender.say();
  sender.hear();
  sender.kill();
  broker.resume();
  const std::vector<Value> jobs = bus.channel("jobs").recv_many(64, no_wait);
  ASSERT_EQ(jobs.size(), 50);
  EXPECT_TRUE(counts_from(jobs.back().tensor()));
}

TEST_F(Lifetime, BytesAreReusedOnlyAfterTheLastHold) {
  Channel channel = bus.channel("channel");
  const void* address = nullptr;
  {
    const Tensor tensor = counting(bus, mib);
    address = tensor.data();
    channel.send(tensor);
  }
  scribble(bus, mib);
  Child holder = Child::spawn([](Link& parent) {
    const Tensor tensor = connect().channel("channel").recv().tensor();
    parent.say();
    parent.hear();
    EXPECT_TRUE(counts_from(tensor));
  });
  holder.hear();
  scribble(bus, mib);
  holder.say();
  EXPECT_EQ(holder.wait(), 0);
  bus.stats();
  EXPECT_EQ(bus.empty({mib}, DType::uint8).data(), address);
}

TEST_F(Lifetime, AReleaseDoesNotCancelADeliveryThatCrossesIt) {
  const Child owner = Child::spawn([](Link& parent) {
    Bus own = connect();
    Channel channel = own.channel("channel", 1);
    for (int round = 0; round < 300; ++round) {
      {
        const Tensor tensor = counting(own, mib / 8, round);
        for (int copy = 0; copy < 3; ++copy) channel.send(tensor);
      }
      scribble(own, mib / 8);
    }
    parent.say();
  });
  Channel channel = bus.channel("channel", 1);
  for (int message = 0; message < 900; ++message)
    ASSERT_TRUE(counts_from(channel.recv(patience).tensor(), message / 3));
  owner.hear();
}

TEST_F(Lifetime, AViewOutlivesItsBusAndTheBroker) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    Broker doomed;
    doomed.make_current();
    EXPECT_EQ(Child::spawn([](Link& /*parent*/) {
                Bus own = connect();
                own.put("theirs", counting(own, 8 * mib, 1));
              }).wait(),
              0);
    std::optional<Bus> handle = doomed.connect();
    const Tensor theirs = handle->get("theirs").tensor();
    const Tensor ours = counting(*handle, 8 * mib, 2);
    handle->put("ours", ours);
    doomed.keeper().end(signal);
    EXPECT_FAILS(handle->stats(), broker_lost, "the broker has stopped");
    EXPECT_FAILS(handle->empty({1}, DType::int8), broker_lost, "");
    handle.reset();
    EXPECT_TRUE(counts_from(theirs, 1));
    EXPECT_TRUE(counts_from(ours, 2));
  }
}

TEST_F(NoLeak, DroppingTheLastViewReachesTheBrokerWithNoFurtherCall) {
  bus.channel("channel").send(counting(bus, 64));
  const Child holder = Child::spawn([](Link& parent) {
    const Bus own = connect();
    Channel channel = connect().channel("channel");
    Value value = channel.recv();
    parent.say();
    parent.hear();
    value = {};
    parent.say_and_hang();
  });
  holder.hear();
  EXPECT_EQ(bus.stats().storages, 1);
  holder.say();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(NoLeak, IdleMemoryGoesBackToTheSystem) {
  const Child owner = Child::spawn([](Link& parent) {
    Bus own = connect();
    own.put("name", counting(own, 64 * mib));
    parent.say_and_hang();
  });
  owner.hear();
  bus.delete_name("name");
  EXPECT_EQ(bus.stats().reserved_bytes, 64 * mib);
  EXPECT_TRUE(eventually([&] { return bus.stats().reserved_bytes == 0; }));
  EXPECT_EQ(segment_memory_bytes(broker.pid()), 0);
}

TEST_F(NoLeak, ADeadOwnerKeepsOnlyThePagesThatAreStillHeld) {
  Child owner = Child::spawn([](Link& parent) {
    Bus own = connect();
    const Tensor unsent = counting(own, 32 * mib);
    own.put("large", counting(own, 16 * mib, 1));
    own.put("small", counting(own, 64, 2));
    parent.say_and_hang();
  });
  owner.hear();
  owner.kill();
  EXPECT_EQ(bus.stats().reserved_bytes, 16 * mib + sysconf(_SC_PAGESIZE));
  EXPECT_TRUE(counts_from(bus.get("large").tensor(), 1));
  bus.delete_name("large");
  EXPECT_TRUE(eventually([&] { return segment_memory_bytes(broker.pid()) <= 2 * mib; }));
  EXPECT_TRUE(counts_from(bus.get("small").tensor(), 2));
  bus.delete_name("small");
  EXPECT_EQ(bus.stats().segments, 0);
  EXPECT_EQ(mapped_segments(getpid()), 0);
}

TEST_F(NoLeak, FiftyKilledClientsAndAKilledBrokerLeaveNothing) {
  const pid_t daemon = broker.pid();
  await_rest(daemon);
  const std::size_t descriptors = open_descriptors(daemon);
  for (int round = 0; round < 50; ++round) {
    Child client = Child::spawn([](Link& parent) {
      const Tensor tensor = connect().empty({256 * mib}, DType::uint8);
      parent.say_and_hang();
    });
    client.hear();
    ASSERT_EQ(segment_memory_bytes(daemon), 256 * mib);
    client.kill();
    ASSERT_EQ(bus.stats().reserved_bytes, 0);
    ASSERT_TRUE(eventually([&] { return open_descriptors(daemon) == descriptors; }));
  }
  bus.put("name", counting(bus, mib));
  broker.kill();
  for (const auto& entry : std::filesystem::directory_iterator(broker.socket().parent_path())) {
    EXPECT_TRUE(entry.is_socket() || entry.file_size() == 0) << entry;
  }
  EXPECT_TRUE(eventually([] { return mapped_segments(getpid()) == 0; }));
}

TEST_F(NoLeak, AConnectionEndsWithItsLastBusAndTensor) {
  const Child client = Child::spawn([](Link& parent) {
    const std::size_t descriptors = open_descriptors(getpid());
    std::optional<Tensor> tensor = connect().zeros({mib}, DType::uint8);
    parent.say();
    parent.hear();
    tensor.reset();
    EXPECT_EQ(open_descriptors(getpid()), descriptors);
    EXPECT_EQ(mapped_segments(getpid()), 0);
    parent.say_and_hang();
  });
  client.hear();
  EXPECT_EQ(bus.stats().clients, 2);
  client.say();
  client.hear();
  EXPECT_EQ(bus.stats().clients, 1);
  EXPECT_EQ(bus.stats().reserved_bytes, 0);
}

}  // namespace
}  // namespace tensorbus::testing
