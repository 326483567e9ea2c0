#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

class Leases : public BusTest {
 protected:
  static Child start_holder() {
    Child holder = Child::spawn([](Link& parent) {
      const Lease job = connect().channel("jobs").lease(patience, 2);
      parent.say_and_hang();
    });
    holder.hear();
    return holder;
  }

  Channel jobs = bus.channel("jobs");
};

TEST_F(Leases, AJobComesBackFirstWhenItsWorkerDiesAndAtLastMoves) {
  jobs.send(counting(bus, 64, 1));
  jobs.send(counting(bus, 64, 2));
  Child first = start_holder();
  broker.crash();
  EXPECT_EQ(jobs.depth(), 1);
  first.kill();
  EXPECT_EQ(jobs.depth(), 2);
  broker.upgrade();
  start_holder().kill();
  EXPECT_TRUE(counts_from(bus.channel("jobs.failed").recv(patience).tensor(), 1));
  EXPECT_THAT(broker.log(), AllOf(HasSubstr("a job of channel \"jobs\" has failed attempt 2"),
                                  HasSubstr("\"jobs.failed\"")));
  EXPECT_TRUE(counts_from(jobs.recv(no_wait).tensor(), 2));
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Leases, ADeadWorkersJobGoesToNoneOfItsOtherThreads) {
  jobs.send(1);
  Child worker = Child::spawn([](Link& parent) {
    Bus own = connect();
    const Lease job = own.channel("jobs").lease();
    std::array others{own.channel("jobs"), own.channel("jobs")};
    const WaitingThread leaser(own, [&] { others[0].lease(); });
    const WaitingThread receiver(own, [&] { others[1].recv(); });
    parent.say_and_hang();
  });
  worker.hear();
  worker.kill();
  EXPECT_EQ(jobs.lease(no_wait).attempt(), 2);
}

TEST_F(Leases, AnEndThatWasSeenBesideALeaseFreesTheName) {
  jobs.send(1);
  jobs.finish();
  Lease job = jobs.lease();
  EXPECT_FAILS(jobs.lease(), closed, "is finished");
  job.done();
  jobs.close();
  EXPECT_THAT(bus.routes(), IsEmpty());
}

TEST_F(Leases, OnlyDoneEndsAJobAndOnlyItsFirstEndingCounts) {
  jobs.send(7);
  for (int lap = 0; lap < 100; ++lap) jobs.send(jobs.recv());
  const std::int64_t number = jobs.lease().value().integer();
  jobs.lease().put_back();
  jobs.lease(no_wait, 9).fail();
  Lease job = jobs.lease();
  EXPECT_EQ(std::pair(job.attempt(), job.value().integer()), std::pair(3U, number));
  job.done();
  job.fail();
  EXPECT_FAILS(jobs.lease(1ms), timeout, "nothing came");
  EXPECT_FAILS(jobs.lease(no_wait, 0), invalid_argument, "at least one attempt");
}

TEST_F(Leases, AFinishedChannelEndsOnlyOnceNoJobCanComeBack) {
  for (int number = 0; number < 3; ++number) jobs.send(number);
  Channel other = bus.channel("jobs");
  Child holder = start_holder();
  Lease own = jobs.lease();
  jobs.finish();
  other.lease().done();
  EXPECT_FAILS(jobs.lease(), closed, "is finished");
  own.done();
  EXPECT_FALSE(other.try_recv());
  const WaitingThread first(bus, [&] { other.lease().done(); });
  const WaitingThread second(bus, [&] { EXPECT_FAILS(jobs.recv(), closed, "is finished"); });
  holder.kill();
}

TEST_F(Leases, AJobOutlastsItsHandleAndIsNotItsChilds) {
  jobs.send(1);
  Channel other = bus.channel("jobs");
  Lease job = jobs.lease();
  jobs.close();
  EXPECT_EQ(Child::fork([&](Link& /*parent*/) { job.fail(); }).wait(), 0);
  EXPECT_EQ(other.depth(), 0);
  job.done();
  EXPECT_EQ(other.depth(), 0);
  EXPECT_EQ(bus.routes("jobs").at(0).handles, 1);
}

class Owned : public BusTest {
 protected:
  Channel own() { return bus.channel("frames", {.owned = true}); }
};

TEST_F(Owned, ReceiversDrainADeadOwnersChannelAndThenHearOfItsDeath) {
  Channel frames = bus.channel("frames", 200);
  Child camera = Child::spawn([](Link& parent) {
    Bus its = connect();
    Channel owner = its.channel("frames", {.owned = true});
    for (std::int64_t number = 0; number < 100; ++number) owner.send(counting(its, 64, number));
    parent.say_and_hang();
  });
  camera.hear();
  broker.crash();
  EXPECT_FAILS(own(), unavailable, "is owned by pid " + std::to_string(camera.pid()));
  camera.kill();
  EXPECT_EQ(bus.channel("frames").depth(), 0);
  EXPECT_FAILS(frames.send(0), closed, "had not finished it");
  broker.crash();
  for (std::int64_t number = 0; number < 99; ++number)
    EXPECT_TRUE(counts_from(frames.recv(no_wait).tensor(), number));
  frames.lease().done();
  EXPECT_FAILS(frames.recv(), owner_gone, "the owner of channel \"frames\" has gone");
}

TEST_F(Owned, ARunGetsNothingOfAnEarlierOne) {
  for (const bool was_finished : {false, true}) {
    {
      Channel earlier = bus.channel("frames");
      earlier.send(counting(bus, 64));
      if (was_finished) earlier.finish();
    }
    Channel owner = own();
    EXPECT_FALSE(owner.try_recv());
    EXPECT_TRUE(storages_become(0));
  }
}

TEST_F(Owned, WaitingReceiversJoinTheRunAndItsCapacityIsTheOwners) {
  Channel frames = bus.channel("frames");
  frames.send(0);
  Lease earlier = frames.lease();
  const WaitingThread receiver(bus, [&] { EXPECT_EQ(frames.recv().integer(), 1); });
  Channel owner = bus.channel("frames", {.capacity = 1, .owned = true});
  earlier.fail();
  owner.send(1);
  owner.send(2, patience);
  EXPECT_FAILS(owner.send(3, no_wait), timeout, "is full");
}

TEST_F(Owned, ACleanCloseFinishesAndWhatIsLeftGoesWithTheLastHandle) {
  Channel frames = bus.channel("frames");
  Channel owner = own();
  EXPECT_EQ(Child::fork([&](Link& /*parent*/) { owner.close(); }).wait(), 0);
  owner.send(counting(bus, 64));
  owner.close();
  EXPECT_FAILS(frames.send(0), closed, "is finished");
  EXPECT_EQ(bus.routes().at(0).bytes, 64);
  frames.close();
  EXPECT_TRUE(storages_become(0));
  EXPECT_THAT(bus.routes(), IsEmpty());
}

TEST_F(Owned, AHandleThatAnExceptionDropsDoesNotFinish) {
  Channel frames = bus.channel("frames");
  EXPECT_FAILS(own().recv(no_wait), timeout, "nothing came");
  EXPECT_FAILS(frames.recv(patience), owner_gone, "has gone");
  frames = bus.channel("frames");
  own();
  EXPECT_FAILS(frames.recv(patience), closed, "is finished");
}

TEST_F(Owned, ASendToAChannelThatAnotherProcessHasFinishedFailsAtOnce) {
  for (const int earlier_values : {0, 100}) {
    Channel sender = bus.channel(std::to_string(earlier_values));
    for (int number = 0; number < earlier_values; ++number) {
      sender.send(number);
      sender.recv();
    }
    EXPECT_EQ(Child::fork([&](Link& /*parent*/) { sender.finish(); }).wait(), 0);
    EXPECT_FAILS(sender.send(0), closed, "is finished");
  }
}

}  // namespace
}  // namespace tensorbus::testing
