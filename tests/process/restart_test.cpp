// A crash of the broker: SIGKILL, after which its keeper starts another.
#include <atomic>

#include "proto/bundle.h"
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
    bus.channel("lost").send(List{sent, plan});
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

TEST_F(Restart, AClientThatIsSlowToComeBackFindsItsBytesWholeAndCanStillSendThem) {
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
  EXPECT_THAT(bus.stats().largest_holders, ::testing::Contains(::testing::Field(
                                               &Holder::description, HasSubstr("not back since a crash"))));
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

TEST_F(Restart, EachOlderHandleReportsTheLossOnceAndThenWorks) {
  Channel sender = bus.channel("jobs", 3);
  Channel receiver = bus.channel("jobs");
  Channel waiter = bus.channel("other");
  Subscription camera = bus.subscribe("camera", {.overflow = Overflow::drop_oldest});
  const int readable = receiver.native_handle();
  sender.send(1);
  bus.publish("camera", 1);
  {
    const WaitingThread waiting(bus, [&] { EXPECT_FAILS(waiter.recv(), broker_lost, "crashed"); });
    broker.crash();
  }
  await_readable(readable, "the handle to report the crash");
  EXPECT_FAILS(sender.send(2), broker_lost, "crashed");
  EXPECT_FAILS(receiver.try_recv(), broker_lost, "crashed");
  EXPECT_FAILS(camera.try_recv(), broker_lost, "crashed");
  EXPECT_FALSE(receiver.try_recv() || waiter.try_recv() || camera.try_recv());

  for (const int job : {3, 4, 5}) sender.send(job, no_wait);
  EXPECT_FAILS(sender.send(6, no_wait), timeout, "is full");
  await_readable(readable, "a value");
  EXPECT_EQ(receiver.recv(no_wait).integer(), 3);
  bus.publish("camera", 2);
  EXPECT_EQ(camera.recv(no_wait).integer(), 2);
}

TEST_F(Restart, ASubscriptionIsInPlaceAgainByTheTimeThatItReportsTheLoss) {
  Child subscriber = Child::spawn([](Link& parent) {
    Subscription camera = connect().subscribe("camera", {.overflow = Overflow::drop_oldest});
    for (int round = 0; round < 20; ++round) {
      parent.say();
      EXPECT_FAILS(camera.recv(), broker_lost, "crashed");
      parent.say();
      EXPECT_EQ(camera.recv(patience).integer(), round);
    }
  });
  for (int round = 0; round < 20; ++round) {
    subscriber.hear();
    broker.crash();
    subscriber.hear();
    bus.publish("camera", round);
  }
  EXPECT_EQ(subscriber.wait(), 0);
}

TEST_F(Restart, AHandleThatTravelledReportsTheLossAndASlowOneRestoresTheCapacity) {
  const Child slow = Child::spawn([](Link& parent) {
    Bus own = connect();
    const Channel jobs = own.channel("jobs", 3);
    parent.say(static_cast<std::int64_t>(jobs.serial()));
    parent.hear();
    own.stats();
    parent.say_and_hang();
  });
  const auto serial = static_cast<std::uint64_t>(slow.hear_number());
  slow.stop();
  broker.crash();
  const Channel newcomer = bus.channel("jobs");
  slow.resume();
  slow.say();
  slow.hear();
  Channel travelled = bus.rejoin("jobs", 3, serial);
  EXPECT_FAILS(travelled.try_recv(), broker_lost, "crashed");
  EXPECT_FALSE(travelled.try_recv());
}

TEST_F(Restart, AGhostKeepsNoBindingThatHadEndedOrIsNewer) {
  const RawClient never_back(broker.socket());
  const auto bind_one = [&] {
    Tensor plan = bus.empty({mib}, DType::int8, Device::meta());
    bus.materialize(plan);
    return plan;
  };
  bind_one();
  EXPECT_TRUE(storages_become(0));
  broker.crash();
  std::optional<Tensor> plan = bind_one();
  broker.upgrade();
  plan.reset();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Restart, AStreamThatWasFinishedEndsAfterItsLossIsReported) {
  Channel older = bus.channel("watched");
  for (const char* name : {"watched", "unwatched"}) {
    Channel sender = bus.channel(name);
    sender.send(1);
    sender.finish();
  }
  broker.crash();
  for (Channel receiver : {older, bus.channel("unwatched")}) {
    EXPECT_FAILS(receiver.recv(), broker_lost, "crashed");
    EXPECT_FAILS(receiver.recv(), closed, "is finished");
  }
  broker.crash();
  EXPECT_FAILS(older.recv(), broker_lost, "crashed");
  EXPECT_FAILS(older.recv(), closed, "is finished");
  EXPECT_FALSE(bus.channel("unwatched").try_recv());
}

TEST_F(Restart, AnOlderTicketAlwaysReportsTheLoss) {
  const std::string older = bus.ticket(counting(bus, 64), {.uses = 5});
  broker.crash();
  const std::string newer = bus.ticket(2);
  EXPECT_FAILS(bus.redeem(older), broker_lost, "before a crash");
  EXPECT_FAILS(connect().redeem(older), broker_lost, "before a crash");
  EXPECT_EQ(bus.redeem(newer).integer(), 2);
  EXPECT_FAILS(bus.redeem(bus.reserve_ticket().text()), not_found, "used up");
  EXPECT_TRUE(everything_goes());
}

TEST_F(Restart, AWaitForANameGoesOnAndMakersStillAgree) {
  const WaitingThread getter(bus, [&] { EXPECT_EQ(bus.get("model", forever).integer(), 2); });
  const Value made = bus.get_or_create("model", [&] {
    broker.crash();
    EXPECT_EQ(bus.get_or_create("model", [] { return 2; }).integer(), 2);
    return 1;
  });
  EXPECT_EQ(made.integer(), 2);
}

TEST_F(Restart, APutWhoseAnswerWasLostIsNotAppliedTwice) {
  wire::Request request;
  proto::write_id(*request.mutable_token(), {1, 2});
  request.mutable_put()->set_name("name");
  *request.mutable_put()->mutable_bundle() = bundle_of({{7, 7}, StorageKind::meta, 4}, {1}, {1});
  const std::uint64_t version = RawClient(broker.socket()).call(request).number();
  bus.put("name", "later");
  broker.upgrade();
  broker.crash();
  EXPECT_EQ(RawClient(broker.socket()).call(request).number(), version);
  EXPECT_EQ(bus.get("name").string(), "later");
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

TEST_F(Restart, AClientOfAnEarlierReleaseIsToldAndKeepsItsMemory) {
  RawClient old(broker.socket());
  old.add_segment();
  broker.crash();
  EXPECT_FALSE(old.next_event());
  EXPECT_EQ(bus.stats().segments, 1);
}

TEST_F(Restart, AnotherBrokerAtThePathIsNotRejoined) {
  const Tensor kept = counting(bus, 64);
  broker.keeper().kill();
  broker.start();
  EXPECT_FAILS(bus.stats(), broker_lost, "stopped");
  EXPECT_EQ(connect().stats().storages, 0);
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
