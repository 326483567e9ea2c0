// A crash of the broker: SIGKILL, after which its keeper starts another.
#include <atomic>
#include <list>

#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

class Restart : public BusTest {
 protected:
  bool everything_goes() {
    return eventually([&] {
      const Stats stats = bus.stats();
      return stats.storages + stats.segments + stats.reserved_bytes == 0 &&
             segment_memory_bytes(broker.keeper().pid()) == 0;
    });
  }
};

TEST_F(Restart, EveryNameIsThereWithItsIdsBytesAndAliasing) {
  Child maker = Child::spawn([](Link& parent) {
    Bus own = connect();
    const Tensor weight = counting(own, 4 * mib, 5);
    own.put("model",
            Dict{{"weight", weight},
                 {"tail", weight.slice(0, 8, 16)},
                 {"plan", own.empty({9}, DType::int8, Device::meta())}},
            {.metadata = "notes"});
    own.put("sealed", counting(own, 4096, 7), {.readonly = true});
    own.put("deleted", 1);
    own.delete_name("deleted");
    parent.say(*weight.storage().id());
  });
  const std::string id = maker.hear();
  ASSERT_EQ(maker.wait(), 0);
  for (int round = 0; round < 3; ++round) {
    broker.crash();
    const Versioned model = bus.get_versioned("model");
    EXPECT_EQ(model.metadata, "notes");
    EXPECT_EQ(model.value.at("weight").tensor().storage().id(), id);
    EXPECT_TRUE(counts_from(model.value.at("weight").tensor(), 5) &&
                counts_from(model.value.at("tail").tensor(), 13));
    EXPECT_EQ(model.value.at("tail").tensor().storage(), model.value.at("weight").tensor().storage());
    EXPECT_EQ(model.value.at("plan").tensor().storage().size_bytes(), 9);
    const Tensor sealed = bus.get("sealed").tensor();
    EXPECT_TRUE(counts_from(sealed, 7) && sealed.storage().readonly());
    EXPECT_EQ(bus.names().size(), 2);
  }
  EXPECT_EQ(bus.activity().crashes, 3);
  bus.delete_name("model");
  bus.delete_name("sealed");
  EXPECT_TRUE(everything_goes());
}

TEST_F(Restart, TheBrokersIdStaysAndIsNoOtherBrokers) {
  broker.crash();
  broker.upgrade();
  EXPECT_EQ(broker.connect().broker_id(), bus.broker_id());
  EXPECT_NE(Broker().connect().broker_id(), bus.broker_id());
}

TEST_F(Restart, VersionsGoOnIncreasingPastADeletionAndARewrittenJournal) {
  std::uint64_t version = 0;
  for (int round = 0; round < 40; ++round) version = bus.put("large", Bytes(mib));
  bus.delete_name("large");
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/" + std::to_string(broker.pid()) + "/fd")) {
    std::error_code closed_meanwhile;
    if (read_symlink(entry, closed_meanwhile).native().starts_with("/memfd:journal")) {
      EXPECT_LT(file_size(entry), 8 * mib);
    }
  }
  broker.crash();
  broker.crash();
  EXPECT_EQ(bus.put("large", 1), version + 1);
}

TEST_F(Restart, HeldTensorsAreSentAgainWithoutACopyWhetherOrNotTheyWereSentBefore) {
  {
    const Tensor unsent = counting(bus, 4096, 1);
    const Tensor sent = counting(bus, 4 * mib, 2);
    const Tensor plan = bus.empty({9}, DType::int8, Device::meta());
    bus.cancel(bus.ticket(List{sent, plan}));
    broker.crash();
    bus.channel("jobs").send(List{unsent, sent, plan}, {.copy = Copy::never});
    EXPECT_EQ(Child::spawn([](Link& /*parent*/) {
                const List values = connect().channel("jobs").recv().list();
                EXPECT_TRUE(counts_from(values[0].tensor(), 1) && counts_from(values[1].tensor(), 2));
                *values[1].tensor().data<std::int64_t>() = -1;
                connect().channel("jobs").send(values);
              }).wait(),
              0);
    EXPECT_EQ(*sent.data<std::int64_t>(), -1);
    const List back = bus.channel("jobs").recv().list();
    EXPECT_TRUE(back[0].tensor().storage() == unsent.storage() &&
                back[2].tensor().storage() == plan.storage());
  }
  EXPECT_TRUE(everything_goes());
}

TEST_F(Restart, AClientThatSleepsThroughCrashesFindsItsBytesWholeAndCanStillSendThem) {
  bus.put("frame", counting(bus, 4 * mib, 3));
  Child slow = Child::spawn([](Link& parent) {
    const Tensor frame = connect().get("frame").tensor();
    parent.say();
    parent.hear();
    EXPECT_TRUE(counts_from(frame, 3));
    connect().channel("jobs").send(frame, {.copy = Copy::never});
  });
  slow.hear();
  slow.stop();
  for (int round = 0; round < 2; ++round) {
    broker.crash();
    bus.put("frame", round);
    scribble(bus, 4 * mib);
  }
  broker.upgrade();
  slow.resume();
  slow.say();
  EXPECT_EQ(slow.wait(), 0);
  EXPECT_TRUE(counts_from(bus.channel("jobs").recv(no_wait).tensor(), 3));
}

TEST_F(Restart, WhatADeadClientHadComesBackAndALiveOnesIdleMemoryToo) {
  Child holder = Child::spawn([](Link& parent) {
    Bus own = connect();
    const Tensor kept = counting(own, 8 * mib);
    parent.say_and_hang();
  });
  holder.hear();
  holder.stop();
  const Tensor small = counting(bus, 64);
  counting(bus, 32 * mib);
  broker.crash();
  EXPECT_TRUE(eventually([&] { return bus.stats().reserved_bytes <= 10 * mib; }));
  EXPECT_GE(bus.stats().reserved_bytes, 8 * mib);
  holder.kill();
  EXPECT_TRUE(eventually([&] { return bus.stats().reserved_bytes <= 2 * mib; }));
  EXPECT_TRUE(counts_from(small));
}

TEST_F(Restart, AChildThatTheBrokerHadNotHeardOfKeepsItsTensors) {
  std::optional<Tensor> inherited = counting(bus, 4 * mib, 4);
  broker.stop();
  Child child = Child::fork([&](Link& parent) {
    parent.hear();
    EXPECT_TRUE(counts_from(*inherited, 4));
    bus.channel("jobs").send(*inherited, {.copy = Copy::never});
  });
  inherited.reset();
  broker.crash();
  scribble(bus, 4 * mib);
  child.say();
  EXPECT_EQ(child.wait(), 0);
  EXPECT_TRUE(counts_from(bus.channel("jobs").recv(no_wait).tensor(), 4));
}

TEST_F(Restart, QueuesSubscriptionsAndTheirCapacitiesStay) {
  Channel jobs = bus.channel("jobs", 3);
  Channel watched = bus.channel("watched");
  Subscription camera = bus.subscribe("camera", {.capacity = 2, .overflow = Overflow::drop_oldest});
  const int readable = watched.native_handle();
  for (const int number : {1, 2, 3}) {
    jobs.send(counting(bus, 4096, number));
    bus.publish("camera", number);
    broker.crash();
  }
  EXPECT_FAILS(jobs.send(4, no_wait), timeout, "is full");
  scribble(bus, 4096);
  for (const int number : {1, 2, 3}) EXPECT_TRUE(counts_from(jobs.recv(no_wait).tensor(), number));
  for (const int number : {2, 3}) EXPECT_EQ(camera.recv(no_wait).integer(), number);
  EXPECT_EQ(camera.dropped(), 1);
  watched.send(1);
  await_readable(readable, "a value");
}

TEST_F(Restart, WhatASenderLeftInItsSocketArrivesWithItsEnd) {
  Channel jobs = bus.channel("jobs", 16);
  Child sender = Child::spawn([](Link& parent) {
    Bus own = connect();
    Channel channel = own.channel("jobs");
    for (int job = 0; job < 10; ++job) {
      channel.send(counting(own, 64, job));
      if (job != 4) continue;
      parent.say();
      parent.hear();
    }
    parent.say_and_hang();
  });
  sender.hear();
  broker.stop();
  sender.say();
  sender.hear();
  sender.kill();
  broker.crash();
  jobs.finish();
  broker.crash();
  for (int job = 0; job < 10; ++job) EXPECT_TRUE(counts_from(jobs.recv(no_wait).tensor(), job));
  EXPECT_FAILS(jobs.recv(), closed, "is finished");
}

TEST_F(Restart, AClientThatDiesWithUnreadRepliesHasEachRequestHandledOnce) {
  {
    RawClient sender(broker.socket());
    sender.open_channel("jobs");
    wire::Request request;
    request.mutable_ping();
    sender.try_post(request);
    await_readable(sender.socket(), "a reply");
    broker.stop();
    request.mutable_send()->set_handle(1);
    *request.mutable_send()->mutable_bundle() = bundle_of({{7, 7}, StorageKind::meta, 4}, {1}, {1});
    sender.notify(request);
  }
  broker.resume();
  EXPECT_EQ(bus.channel("jobs").recv_many(8, no_wait).size(), 1);
}

TEST_F(Restart, TicketsKeepTheirUses) {
  const std::string ticket = bus.ticket(counting(bus, 64, 5), {.uses = 2});
  for (int use = 0; use < 2; ++use) {
    broker.crash();
    EXPECT_TRUE(counts_from(bus.redeem(ticket).tensor(), 5));
  }
  broker.crash();
  EXPECT_FAILS(bus.redeem(ticket), not_found, "used up");
  EXPECT_TRUE(everything_goes());
}

TEST_F(Restart, WaitsGoOnInTheirOrderAndAMakerKeepsItsClaim) {
  Channel jobs = bus.channel("jobs");
  Channel full = bus.channel("full", 1);
  full.send(1);
  const WaitingThread first(bus, [&] { EXPECT_EQ(jobs.recv().integer(), 1); });
  const WaitingThread second(bus, [&] { EXPECT_EQ(jobs.recv().integer(), 2); });
  const WaitingThread sender(bus, [&] { full.send(2); });
  const WaitingThread getter(bus, [&] { EXPECT_EQ(bus.get("model", forever).integer(), 7); });
  bus.get_or_create("model", [&] {
    broker.crash();
    EXPECT_FAILS(bus.get_or_create("model", [] { return 8; }, {.timeout = no_wait}), timeout, "still making");
    return 7;
  });
  for (const int job : {1, 2}) jobs.send(job);
  for (const int job : {1, 2}) EXPECT_EQ(full.recv().integer(), job);
}

TEST_F(Restart, MetaBindingsAndGrowthStay) {
  const Tensor named = bus.empty({4}, DType::int64, Device::meta());
  const Tensor held = bus.empty({4}, DType::int64, Device::meta());
  bus.put("plan", named);
  for (const Tensor& plan : {named, held}) *bus.materialize(plan).tensor().data<std::int64_t>() = 9;
  EXPECT_EQ(Child::spawn([](Link& /*parent*/) {
              Bus own = connect();
              Tensor plan = own.empty({1}, DType::int8, Device::meta());
              own.put("grown", plan);
              own.cancel(own.ticket(plan.set_storage(plan.storage(), 0, {100}, {1})));
            }).wait(),
            0);
  broker.crash();
  scribble(bus, 32);
  for (const Tensor& plan : {bus.get("plan").tensor(), held})
    EXPECT_EQ(*bus.materialize(plan).tensor().data<std::int64_t>(), 9);
  EXPECT_EQ(bus.get("grown").tensor().storage().size_bytes(), 100);
}

TEST_F(Restart, AnotherBrokerAtThePathIsNotRejoined) {
  const Tensor kept = counting(bus, 64);
  broker.keeper().kill();
  broker.start();
  EXPECT_FAILS(bus.stats(), broker_lost, "stopped");
  EXPECT_EQ(connect().stats().storages, 0);
}

TEST(RestartAtTheLimit, TakesNoMoreDescriptorsThanTheBrokerHad) {
  Broker broker({.descriptor_limit = 128});
  std::list<RawClient> clients;
  while (clients.size() < 90) clients.emplace_back(broker.socket());
  broker.crash();
  wire::Request ping;
  ping.mutable_ping();
  for (RawClient& client : clients) EXPECT_FALSE(client.call(ping).has_failure());
}

TEST_F(Restart, AKeeperThatIsToldToEndEndsEvenAStoppedBroker) {
  broker.stop();
  EXPECT_EQ(broker.keeper().end(SIGTERM), 0);
}

TEST_F(Restart, AllocationsAndPutsGoThroughCrashesAtAnyMoment) {
  std::atomic<bool> done = false;
  std::vector<std::jthread> workers;
  for (const std::string name : {"a", "b", "c"}) {
    workers.emplace_back([&, name] {
      for (std::int64_t round = 0; !done; ++round) {
        bus.put(name, counting(bus, std::int64_t{64} << (round % 17), round), {.readonly = round % 3 == 0});
        ASSERT_TRUE(counts_from(bus.get(name).tensor(), round));
      }
    });
  }
  for (int round = 0; round < 15; ++round) {
    bus.get_versioned("a", bus.get_versioned("a", 0, patience).version, patience);
    broker.crash();
  }
  done = true;
}

}  // namespace
}  // namespace tensorbus::testing
