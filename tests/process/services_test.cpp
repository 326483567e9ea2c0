#include <future>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

class Services : public BusTest {
 protected:
  explicit Services(BrokerOptions options = {}) : BusTest(std::move(options)) {}

  static Child start_echo() {
    return Child::spawn([](Link& /*parent*/) {
      for (Request& request : connect().serve("s")) request.reply(request.value());
    });
  }

  static Call begin(Service& to, const Value& value) {
    Call call = to.prepare(patience);
    call.send(value);
    return call;
  }

  static Value answer_to(Call& call) { return call.next(patience).value().value.value(); }

  // Enough calls for both ways to have lanes, if the broker has any.
  void warm_up(Server& server) {
    for (int number = 0; number < 100; ++number) {
      Call call = begin(service, counting(bus, 64));
      server.recv(patience).reply(counting(bus, 64));
      answer_to(call);
    }
  }

  Service service = bus.service("s");
};

TEST_F(Services, ACallWaitsForAWorkerAndSharesItsTensors) {
  const Tensor sent = counting(bus, 64);
  Call early = begin(service, sent);
  EXPECT_EQ(service.depth(), 1);
  const Child worker = start_echo();
  EXPECT_EQ(answer_to(early).tensor().storage(), sent.storage());
}

TEST_F(Services, ThreadsAndWorkersNeverMixUpAnswers) {
  const std::array workers{start_echo(), start_echo()};
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (std::int64_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (std::int64_t number = 1000 * thread; number < 1000 * thread + 150 * (thread + 1); ++number)
        ASSERT_TRUE(counts_from(service.call(counting(bus, 64, number), {patience}).tensor(), number));
    });
  }
  threads.clear();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Services, AFreeWorkerGetsTheNextRequest) {
  Server busy = bus.serve("s");
  Call slow = begin(service, 0);
  Request held = busy.recv(patience);
  const Child free = start_echo();
  for (std::int64_t number = 0; number < 100; ++number)
    EXPECT_EQ(service.call(number, {patience}).integer(), number);
  EXPECT_TRUE(held.reply(7));
  EXPECT_EQ(answer_to(slow).integer(), 7);
}

TEST_F(Services, EachWayOfNotAnsweringEndsTheCall) {
  Server server = bus.serve("s");
  Server other = bus.serve("s");
  warm_up(server);
  std::vector<Call> calls;
  calls.reserve(4);
  for (int number = 0; number < 4; ++number) calls.push_back(begin(service, number));
  server.recv().fail("out of paper");
  server.recv();
  Request closed_on = server.recv();
  const Request aborted_on = other.recv();
  server.close();
  other.abort();
  EXPECT_FAILS(calls[0].next(), remote_error, "service \"s\": out of paper");
  EXPECT_FAILS(calls[1].next(), remote_error, "dropped the request unanswered");
  EXPECT_FAILS(calls[2].next(), remote_error, "closed with the request unanswered");
  EXPECT_FAILS(calls[3].next(), worker_lost, "has stopped");
  EXPECT_FAILS(calls[3].next(), closed, "the call has ended");
  EXPECT_TRUE(closed_on.cancelled());
  EXPECT_FALSE(closed_on.reply(0));
}

TEST_F(Services, AKilledWorkerLosesOnlyTheRequestThatItHad) {
  Child worker = Child::spawn([](Link& parent) {
    Bus own = connect();
    own.set_label("doomed");
    for (Request& request : own.serve("s")) {
      if (request.value().kind() == Value::Kind::none) parent.say_and_hang();
      request.reply(request.value());
    }
  });
  for (int number = 0; number < 100; ++number) service.call(number, {patience});
  std::array calls{begin(service, 1), begin(service, {}), begin(service, 3)};
  worker.hear();
  worker.kill();
  EXPECT_EQ(answer_to(calls[0]).integer(), 1);
  EXPECT_FAILS(calls[1].next(patience), worker_lost, "\"doomed\" had the request");
  const Child next = start_echo();
  EXPECT_EQ(answer_to(calls[2]).integer(), 3);
}

TEST_F(Services, ARetryGoesToAnotherWorkerButNotAfterAPart) {
  const auto lose = [&](bool after_a_part) {
    Server server = bus.serve("s");
    Request request = server.recv(patience);
    if (after_a_part) request.send(1);
    server.abort();
  };
  AnswerStream parts = service.stream(0, {patience, 2});
  lose(false);
  std::future<Value> first = std::async([&] { return parts.next().value(); });
  lose(true);
  EXPECT_EQ(first.get().integer(), 1);
  EXPECT_FAILS(parts.next(), worker_lost, "has stopped");
  EXPECT_FALSE(parts.next());
  EXPECT_EQ(service.depth(), 0);
}

TEST_F(Services, WhatNobodyWaitsForIsNeverDeliveredAndHoldsNothing) {
  Server server = bus.serve("s");
  for (int round = 0; round < 3; ++round) {
    warm_up(server);
    EXPECT_FAILS(service.call(counting(bus, 64), {1ms}), timeout, "gave no answer in time");
    EXPECT_FAILS(server.recv(no_wait), timeout, "no request came");
    warm_up(server);
    Call late = begin(service, counting(bus, 64));
    const Call unread = begin(service, counting(bus, 64));
    Request taken = server.recv(patience);
    server.recv(patience).reply(counting(bus, 64));
    EXPECT_FALSE(taken.cancelled());
    late.cancel();
    EXPECT_TRUE(eventually([&] { return taken.cancelled(); }));
    EXPECT_FALSE(taken.send(0) || taken.reply(counting(bus, 64)));
  }
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Services, ARequestThatWasWithdrawnWhileTheBrokerWasStoppedIsNotDelivered) {
  const Child worker = Child::spawn([](Link& parent) {
    Server server = connect().serve("s");
    for (int number = 0; number < 100; ++number) server.recv().reply(0);
    parent.hear();
    parent.say(server.recv().value().integer());
  });
  for (int number = 0; number < 100; ++number) service.call(0, {patience});
  Call withdrawn = service.prepare();
  withdrawn.send(1);
  broker.stop();
  withdrawn.cancel();
  worker.say();
  await_rest(worker.pid());
  broker.resume();
  const Call wanted = begin(service, 2);
  EXPECT_EQ(worker.hear_number(), 2);
}

TEST_F(Services, ADeadCallerLeavesNothing) {
  Server server = bus.serve("s");
  Child caller = Child::spawn([](Link& parent) {
    Bus own = connect();
    Service its = own.service("s");
    for (int number = 0; number < 100; ++number) its.call(0);
    const std::array calls{begin(its, counting(own, 64)), begin(its, counting(own, 64)),
                           begin(its, counting(own, 64))};
    parent.say_and_hang();
  });
  for (int number = 0; number < 100; ++number) server.recv(patience).reply(0);
  caller.hear();
  {
    server.recv().reply(counting(bus, mib));
    Request taken = server.recv();
    caller.kill();
    EXPECT_TRUE(eventually([&] { return taken.cancelled(); }));
    EXPECT_FALSE(taken.reply(counting(bus, mib)));
  }
  EXPECT_EQ(server.depth(), 0);
  EXPECT_TRUE(storages_become(0));
  EXPECT_EQ(bus.routes("s").at(0).members.size(), 2);
}

TEST_F(Services, AFullServiceServesItsCallersInTheOrderOfTheirComing) {
  Server server = bus.serve("s", 1);
  std::vector<Child> processes;
  for (std::int64_t number = 0; number < 4; ++number) {
    processes.push_back(
        Child::spawn([](Link& parent) { connect().service("s").call(parent.hear_number()); }));
    processes.back().say(number);
    ASSERT_TRUE(eventually([&] { return std::cmp_greater(server.depth(), number); }));
  }
  std::deque<WaitingThread> threads;
  for (std::int64_t number = 4; number < 8; ++number)
    threads.emplace_back(bus, [&, number] { service.call(number); });
  EXPECT_EQ(server.depth(), 5);
  EXPECT_FAILS(service.call(0, {1ms}), timeout, "is full");
  for (std::int64_t number = 0; number < 8; ++number) {
    Request request = server.recv(patience);
    EXPECT_EQ(request.value().integer(), number);
    request.reply();
  }
}

TEST_F(Services, ABatchTakesWhatComesInItsWindow) {
  Server server = bus.serve("s");
  std::vector<Call> calls{begin(service, 0), begin(service, 1)};
  std::future<std::vector<Request>> batch =
      std::async([&] { return server.recv_many(3, patience, patience); });
  EXPECT_TRUE(eventually([&] { return server.depth() == 0; }));
  calls[0].cancel();
  calls.push_back(begin(service, 2));
  server.put_back(batch.get());
  for (Request& request : server.recv_many(9, no_wait, 1ms)) request.reply(request.value());
  EXPECT_EQ(answer_to(calls[1]).integer() + answer_to(calls[2]).integer(), 3);
}

TEST_F(Services, CallsInEveryStageSurviveACrashAndAnUpgrade) {
  Server server = bus.serve("s");
  for (const auto restart : {&Broker::crash, &Broker::upgrade}) {
    warm_up(server);
    std::vector<Call> calls;
    calls.reserve(5);
    for (std::int64_t number = 0; number < 5; ++number)
      calls.push_back(begin(service, counting(bus, 64, number)));
    Server doomed = bus.serve("s");
    server.recv().reply(0);
    Request streaming = server.recv();
    streaming.send(1);
    const Request to_cancel = server.recv();
    const Request to_lose = doomed.recv();
    (broker.*restart)();
    streaming.reply(2);
    calls[2].cancel();
    doomed.abort();
    server.recv(patience).reply(4);
    EXPECT_THAT((std::array{answer_to(calls[0]).integer(), answer_to(calls[1]).integer(),
                            answer_to(calls[1]).integer(), answer_to(calls[4]).integer()}),
                ElementsAre(0, 1, 2, 4));
    EXPECT_FAILS(calls[3].next(patience), worker_lost, "");
    EXPECT_TRUE(eventually([&] { return to_cancel.cancelled(); }));
  }
}

TEST_F(Services, AForkedChildCallsAndServesButHasNoneOfItsParentsCalls) {
  Server server = bus.serve("s");
  warm_up(server);
  Call parents = begin(service, 1);
  Request request = server.recv();
  Child child = Child::fork([&](Link& /*parent*/) {
    EXPECT_FAILS(parents.next(no_wait), closed, "the call has ended");
    EXPECT_FALSE(request.reply(0));
    Call own = begin(service, 2);
    server.recv(patience).reply(3);
    EXPECT_EQ(answer_to(own).integer(), 3);
  });
  EXPECT_EQ(child.wait(), 0);
  EXPECT_TRUE(request.reply(4));
  EXPECT_EQ(answer_to(parents).integer(), 4);
}

TEST_F(Services, DeletingOrClosingEndsTheCalls) {
  Server server = bus.serve("s");
  warm_up(server);
  std::array calls{begin(service, 0), begin(service, counting(bus, 64))};
  const Request taken = server.recv();
  bus.delete_route(RouteKind::service, "s");
  for (Call& call : calls) EXPECT_FAILS(call.next(patience), remote_error, "it was deleted");
  EXPECT_TRUE(taken.cancelled());
  EXPECT_FALSE(server.next());
  EXPECT_FAILS(service.call(0), closed, "was deleted");
  EXPECT_TRUE(storages_become(0));

  Service again = bus.service("s");
  const WaitingThread waiting(bus, [&] { EXPECT_FAILS(again.call(0), closed, "closed"); });
  again.close();
}

class ServicesWithLittleMemory : public Services {
 protected:
  ServicesWithLittleMemory() : Services({.arguments = {"--quota=64MiB"}}) {}
};

TEST_F(ServicesWithLittleMemory, AStoppedCallerStallsNoWorkerAndItsStreamIsCutOff) {
  const Child caller = Child::spawn([](Link& parent) {
    std::int64_t parts = 0;
    const auto read_all = [&] {
      for (const Value& part : connect().service("s").stream(0))
        EXPECT_TRUE(counts_from(part.tensor(), parts++));
    };
    EXPECT_FAILS(read_all(), remote_error, "had left 8 MiB of answers untaken");
    parent.say(parts);
  });
  Request request = bus.serve("s").recv(patience);
  caller.stop();
  for (std::int64_t part = 0; request.send(counting(bus, mib, part)); ++part)
    ASSERT_LE(bus.stats().live_bytes, 9 * mib);
  caller.resume();
  EXPECT_THAT(caller.hear_number(), ::testing::AnyOf(8, 9));
}

TEST_F(ServicesWithLittleMemory, ViewsOfOneStorageCountOnce) {
  AnswerStream parts = service.stream(0, {patience});
  const Tensor whole = counting(bus, 16 * mib);
  Request request = bus.serve("s").recv(patience);
  for (std::int64_t part = 0; part < 100; ++part) request.send(whole.slice(0, part, part + 1));
  request.reply();
  bus.stats();
  std::int64_t count = 0;
  for (const Value& part : parts) EXPECT_TRUE(counts_from(part.tensor(), count++));
  EXPECT_EQ(count, 100);
}

class ServicesWithASmallShare : public Services {
 protected:
  ServicesWithASmallShare() : Services({.arguments = {"--client-memory=2MiB"}}) {}
};

TEST_F(ServicesWithASmallShare, ACallerThatTakesNoAnswersIsHeldBackUntilItDoes) {
  Server server = bus.serve("s", 2);
  std::vector<Call> calls;
  const auto call_on = [&] {
    while (calls.size() < 100) {
      calls.push_back(service.prepare(no_wait));
      calls.back().send(0, {.timeout = no_wait});
      server.recv(patience).reply(Bytes(100 << 10));
    }
  };
  EXPECT_FAILS(call_on(), timeout, "service \"s\" is full: ");
  answer_to(calls.front());
  service.prepare(patience);
}

class ServicesOnLanes : public Services {
 protected:
  ServicesOnLanes() : Services({.lanes = "as by default"}) {}
};

TEST_F(ServicesOnLanes, ARequestInAnotherCallersNameEndsTheCallsInAnError) {
  Server server = bus.serve("s");
  warm_up(server);
  broker.stop();
  Call call = begin(service, "forged");
  bool has_forged = false;
  for (const std::span<std::uint8_t> lane : mappings_of(getpid(), "lane", true)) {
    const auto text = std::ranges::search(lane, std::string_view("forged"), {}, {},
                                          [](char c) { return static_cast<std::uint8_t>(c); });
    if (!text.empty()) has_forged = (*text.end() ^= 0x40) != 0;  // The envelope's inbox follows the tree.
  }
  broker.resume();
  ASSERT_TRUE(has_forged);
  EXPECT_FAILS(call.next(patience), unavailable, "has overwritten the shared memory");
  EXPECT_EQ(server.depth(), 0);
  warm_up(server);
}

TEST_F(ServicesOnLanes, CallsGoOnWhileTheBrokerIsStoppedAndItsDeathLosesNoWorkersLoss) {
  Child worker = Child::spawn([](Link& parent) {
    for (Request& request : connect().serve("s")) {
      if (request.value().kind() == Value::Kind::none) parent.say_and_hang();
      request.reply(request.value());
    }
  });
  for (int number = 0; number < 300; ++number) service.call(counting(bus, 64), {patience});
  broker.stop();
  for (std::int64_t number = 0; number < 100; ++number)
    ASSERT_TRUE(counts_from(service.call(counting(bus, 64, number), {patience}).tensor(), number));
  std::array calls{begin(service, 1), begin(service, {})};
  worker.hear();
  worker.kill();
  broker.crash();
  EXPECT_EQ(answer_to(calls[0]).integer(), 1);
  EXPECT_FAILS(calls[1].next(patience), worker_lost, "had the request");
  EXPECT_TRUE(storages_become(0));
}

}  // namespace
}  // namespace tensorbus::testing
