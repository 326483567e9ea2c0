#include <poll.h>
#include <csignal>

#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

using Channels = BusTest;

bool is_readable(int descriptor) {
  pollfd watched{descriptor, POLLIN, 0};
  return poll(&watched, 1, 0) == 1;
}

// Hears a channel's name and a count, sends 0, 1, 2 and so on under its pid, and exits.
void count_into_channel(Link& parent) {
  Channel channel = connect().channel(parent.hear());
  const std::int64_t count = parent.hear_number();
  for (std::int64_t number = 0; number < count; ++number) channel.send(List{getpid(), number});
}

TEST_F(Channels, EachValueArrivesOnceAndInItsSendersOrder) {
  Channel jobs = bus.channel("jobs", 8);
  std::vector<Child> senders;
  while (senders.size() < 3) {
    senders.push_back(Child::spawn(count_into_channel));
    senders.back().say("jobs");
    senders.back().say(1000);
  }
  std::map<std::int64_t, std::int64_t> next;
  for (int received = 0; received < 3000;) {
    const std::vector<Value> batch = jobs.recv_many(100, patience);
    ASSERT_LE(batch.size(), 3 * 8);
    for (const Value& job : batch) ASSERT_EQ(job.at(1).integer(), next[job.at(0).integer()]++);
    received += static_cast<int>(batch.size());
  }
  EXPECT_FALSE(jobs.try_recv());
}

TEST_F(Channels, AHandleThatRejoinsFindsAnEndThatCameMeanwhile) {
  // The first channel goes unused, and so the end is that of a second one.
  const std::uint64_t serial = bus.channel("jobs", 2).serial();
  Channel jobs = bus.rejoin("jobs", 2, serial);
  jobs.send(1);
  jobs.finish();
  EXPECT_EQ(bus.rejoin("jobs", 2, serial).recv(no_wait).integer(), 1);
  EXPECT_FAILS(jobs.recv(no_wait), closed, "is finished");
  jobs.close();

  Channel next = bus.channel("jobs", 5);
  next.send(2);
  EXPECT_FAILS(bus.rejoin("jobs", 2, serial).recv(no_wait), closed, "is finished");
  EXPECT_FAILS(bus.rejoin("jobs", 2, serial).send(3), closed, "is finished");
  EXPECT_EQ(bus.rejoin("jobs", 5, next.serial()).recv(no_wait).integer(), 2);

  bus.delete_channel("jobs");
  EXPECT_FAILS(bus.rejoin("jobs", 5, next.serial()).recv(no_wait), closed, "was deleted");
  EXPECT_FALSE(bus.channel("jobs").try_recv());
}

TEST_F(Channels, CapacityIsExactForOneSender) {
  for (const int capacity : {1, 3, 64, 700}) {
    Channel jobs = bus.channel(std::to_string(capacity), capacity);
    for (int job = 0; job < capacity; ++job) jobs.send(job, no_wait);
    EXPECT_FAILS(jobs.send(-1, no_wait), timeout, "is full");
    EXPECT_FAILS(bus.channel(std::to_string(capacity)).send(-1, 10ms), timeout, "is full");
    const WaitingThread sender(bus, [&] { jobs.send(capacity); });
    for (int job = 0; job <= capacity; ++job) ASSERT_EQ(jobs.recv(patience).integer(), job);
  }
}

TEST_F(Channels, ACapacityIs64UnlessGivenAndCannotConflict) {
  const Channel jobs = bus.channel("jobs");
  EXPECT_EQ(jobs.capacity(), 64);
  EXPECT_FAILS(bus.channel("jobs", 8), invalid_argument, "has a capacity of 64, not 8");
  EXPECT_FAILS(bus.channel("other", 0), invalid_argument, "at least 1");
}

TEST_F(Channels, LastWhileTheyHaveHandlesValuesOrAnUnseenEnd) {
  bus.channel("jobs", 5);
  bus.channel("jobs", 6).send(1);
  EXPECT_EQ(bus.channel("jobs").capacity(), 6);
  bus.channel("jobs").finish();
  EXPECT_EQ(bus.channel("jobs").recv(no_wait).integer(), 1);
  EXPECT_FAILS(bus.channel("jobs").recv(), closed, "is finished");
  EXPECT_EQ(bus.channel("jobs").capacity(), 64);
}

TEST_F(Channels, WhatWasSentBeforeATryRecvIsFound) {
  Channel jobs = bus.channel("jobs");
  const Child sender = Child::spawn([](Link& parent) {
    Channel own = connect().channel("jobs");
    while (true) {
      // More than one read of the broker takes, so the receiver's request overtakes its end.
      own.send(Bytes(static_cast<std::size_t>(parent.hear_number())));
      parent.say();
    }
  });
  for (int round = 0; round < 300; ++round) {
    sender.say(round * 1000);
    sender.hear();
    ASSERT_TRUE(jobs.try_recv()) << round;
  }
}

TEST_F(Channels, AReceiveThatTimesOutConsumesNothing) {
  Channel jobs = bus.channel("jobs", 1);
  EXPECT_FAILS(jobs.recv(1ms), timeout, "nothing came from \"jobs\"");
  const Child sender = Child::spawn(count_into_channel);
  sender.say("jobs");
  sender.say(1000);
  for (int expected = 0, attempt = 0; expected < 1000; ++attempt) {
    try {
      ASSERT_EQ(jobs.recv(1us * (1 + attempt % 60)).at(1).integer(), expected);
      ++expected;
    } catch (const Error& failure) {
      ASSERT_EQ(failure.code(), ErrorCode::timeout);
    }
  }
}

TEST_F(Channels, ATimeoutHoldsWhileTheBrokerIsStoppedAndLosesNothing) {
  Channel jobs = bus.channel("jobs");
  for (int job = 0; job < 3; ++job) jobs.send(counting(bus, 64, job));
  Channel impatient = bus.channel("jobs");
  broker.stop();
  EXPECT_FAILS(impatient.recv_many(2, 10ms), timeout, "may be stopped");
  impatient.close();
  broker.resume();
  bus.stats();
  for (int job = 0; job < 3; ++job) EXPECT_TRUE(counts_from(jobs.recv(no_wait).tensor(), job));
  EXPECT_EQ(bus.stats().storages, 0);
}

TEST_F(Channels, ARetryAfterSuchATimeoutKeepsTheOrder) {
  Channel jobs = bus.channel("jobs");
  jobs.send(1);
  jobs.send(2);
  broker.stop();
  EXPECT_FAILS(jobs.recv(10ms), timeout, "may be stopped");
  EXPECT_FAILS(jobs.recv(10ms), timeout, "may be stopped");
  broker.resume();
  EXPECT_EQ(jobs.recv().integer(), 1);
  EXPECT_EQ(jobs.recv().integer(), 2);
}

TEST_F(Channels, ABatchThatNeverLeftGoesToTheNextReceiverInOrder) {
  Channel jobs = bus.channel("jobs");
  for (int job = 0; job < 3; ++job) jobs.send(List{job, Bytes(300'000)});
  std::optional<RawClient> deaf(broker.socket());
  deaf->open_channel("jobs");
  wire::Request request;
  request.mutable_receive()->set_handle(1);
  request.mutable_receive()->set_most(3);
  deaf->try_post(request);
  bus.stats();
  const WaitingThread receiver(bus, [&] { EXPECT_EQ(jobs.recv().at(0).integer(), 0); });
  deaf.reset();
}

TEST_F(Channels, AValueIsNotLostToAReceiverThatDiedWaiting) {
  Channel jobs = bus.channel("jobs");
  Child victim = Child::spawn([](Link& parent) {
    Channel own = connect().channel("jobs");
    parent.say();
    own.recv();
  });
  victim.hear();
  await_waiting(bus, victim.pid());
  broker.stop();
  jobs.send(7);
  victim.kill();
  broker.resume();
  EXPECT_EQ(jobs.recv(no_wait).integer(), 7);
}

TEST_F(Channels, FinishLetsReceiversDrainAndStopsSenders) {
  Child sender = Child::spawn(count_into_channel);
  sender.say("jobs");
  sender.say(10);
  EXPECT_EQ(sender.wait(), 0);
  Channel jobs = bus.channel("jobs");
  jobs.finish();
  EXPECT_FAILS(jobs.send(0), closed, "is finished");
  std::int64_t count = 0;
  for (const Value& job : jobs) EXPECT_EQ(job.at(1).integer(), count++);
  EXPECT_EQ(count, 10);
  EXPECT_FAILS(jobs.try_recv(), closed, "is finished");
}

TEST_F(Channels, DeletionDropsTheValuesAndEndsTheWaits) {
  Channel full = bus.channel("full", 1);
  Channel empty = bus.channel("empty");
  full.send(counting(bus, 64));
  const WaitingThread sender(bus, [&] { EXPECT_FAILS(full.send(2), closed, "was deleted"); });
  const WaitingThread receiver(bus, [&] { EXPECT_FAILS(empty.recv(), closed, "was deleted"); });
  bus.delete_channel("full");
  bus.delete_channel("empty");
  EXPECT_EQ(bus.stats().storages, 0);
  EXPECT_FALSE(bus.channel("full", 9).try_recv());
  EXPECT_FAILS(bus.delete_channel("none"), not_found, "no channel \"none\"");
}

TEST_F(Channels, ALateRefusalIsRaisedByTheNextCall) {
  for (const bool iterating : {false, true}) {
    Channel jobs = bus.channel("jobs");
    RawClient deleter(broker.socket());
    wire::Request request;
    request.set_delete_channel("jobs");
    broker.stop();
    deleter.try_post(request);
    {
      // The send is under way before the deletion, and is too large to arrive before it.
      const WaitingThread sender([&] { jobs.send(List{bus.empty({0}, DType::int8), Bytes(16 * mib)}); });
      broker.resume();
    }
    if (iterating) {
      bus.stats();
      EXPECT_FAILS(jobs.begin(), closed, "an earlier send was refused: channel \"jobs\" was deleted");
    } else {
      EXPECT_FAILS(jobs.flush(), closed, "an earlier send was refused");
    }
    EXPECT_TRUE(storages_become(0));
  }
}

TEST_F(Channels, FitAnEventLoop) {
  Channel jobs = bus.channel("jobs");
  const int descriptor = jobs.native_handle();
  jobs.flush();
  EXPECT_FALSE(is_readable(descriptor));
  const Child sender = Child::spawn(count_into_channel);
  sender.say("jobs");
  sender.say(300);
  for (int expected = 0; expected < 300;) {
    await_readable(descriptor, "a value");
    if (const auto job = jobs.try_recv()) {
      ASSERT_EQ(job->at(1).integer(), expected++);
    }
  }
  EXPECT_FALSE(jobs.try_recv());
  EXPECT_FALSE(jobs.try_recv());
  EXPECT_FALSE(is_readable(descriptor));
  bus.channel("jobs").finish();
  await_readable(descriptor, "the end");
  EXPECT_FAILS(jobs.try_recv(), closed, "is finished");
}

TEST_F(Channels, WaitsAndEventLoopsNoticeADeadBroker) {
  Channel jobs = bus.channel("jobs");
  const int descriptor = jobs.native_handle();
  const WaitingThread receiver(bus, [&] { EXPECT_FAILS(jobs.recv(), broker_lost, "stopped"); });
  const WaitingThread getter(bus, [&] { EXPECT_FAILS(bus.get("name", forever), broker_lost, "stopped"); });
  broker.kill();
  await_readable(descriptor, "the loss");
  EXPECT_FAILS(jobs.send(1), broker_lost, "stopped");
}

TEST_F(Channels, ValuesThatArePutBackComeFirstAndInOrder) {
  Channel jobs = bus.channel("jobs");
  for (std::int64_t job = 0; job < 3; ++job) jobs.send(counting(bus, 64, job));
  jobs.finish();
  jobs.put_back(jobs.recv_many(2));
  Child receiver = Child::spawn([](Link& /*parent*/) {
    std::int64_t count = 0;
    for (const Value& job : connect().channel("jobs")) EXPECT_TRUE(counts_from(job.tensor(), count++));
    EXPECT_EQ(count, 3);
  });
  EXPECT_EQ(receiver.wait(), 0);
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Channels, OnceItsLastHandleIsDroppedAnotherProcessGetsANewChannel) {
  constexpr int rounds = 300;
  RawClient other(broker.socket());
  for (int round = 1; round <= rounds; ++round) {
    {
      Channel jobs = bus.channel("jobs", 2);
      jobs.finish();
      EXPECT_FAILS(jobs.recv(), closed, "");
    }
    wire::Request request;
    request.mutable_open()->set_handle(static_cast<proto::HandleId>(round));
    request.mutable_open()->set_name("jobs");
    request.mutable_open()->set_capacity(4);
    ASSERT_EQ(other.call(request).failure().message(), "") << round;
    wire::Request deletion;
    deletion.set_delete_channel("jobs");
    other.call(deletion);
  }
}

TEST_F(Channels, ASenderCanWaitForRoomWithoutSending) {
  Channel jobs = bus.channel("jobs", 1);
  jobs.send(1);
  EXPECT_FAILS(jobs.wait_for_room(10ms), timeout, "");
  {
    const WaitingThread sender(bus, [&] { jobs.wait_for_room(); });
    EXPECT_EQ(jobs.recv().integer(), 1);
  }
  EXPECT_FALSE(jobs.try_recv());
  jobs.send(2, no_wait);
}

}  // namespace
}  // namespace tensorbus::testing
