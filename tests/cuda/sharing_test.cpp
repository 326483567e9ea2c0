// What holds for owned and borrowed storages alike.
#include <sched.h>

#include <algorithm>
#include <random>

#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

class Sharing : public CudaTest, public ::testing::WithParamInterface<Sort> {
 protected:
  // The child's first message is the sort.
  static Child spawn(Child::Body body) {
    Child child = Child::spawn(body);
    child.say(static_cast<int>(GetParam()));
    return child;
  }
};

Sort hear_sort(const Link& parent) { return static_cast<Sort>(parent.hear_number()); }

TEST_P(Sharing, EveryRouteBringsViewsOfOneStorageAndWritesGoBothWays) {
  Routes routes(bus);
  Child sender = spawn([](Link& parent) {
    Bus own = connect();
    Routes out(own, false);
    const Sort sort = hear_sort(parent);
    for (const Route route : all_routes) {
      const Tensor whole = make(own, sort, 4096, 7);
      parent.say(out.send(
          route, Dict{{"whole", whole}, {"half", whole.slice(0, 2048, 4096)}, {"host", counting(own, 64)}}));
      EXPECT_EQ(parent.hear(), whole.storage().id());
      EXPECT_EQ(bytes_on_gpu(whole), std::string(2048, 7) + std::string(2048, 9));
    }
  });
  for (const Route route : all_routes) {
    const Value value = routes.receive(route, sender.hear());
    const Storage storage = value.at("whole").tensor().storage();
    EXPECT_EQ(value.at("half").tensor().storage(), storage);
    EXPECT_EQ(storage.device(), gpu0);
    EXPECT_EQ(storage.borrowed(), GetParam() == Sort::borrowed);
    EXPECT_TRUE(storage.is_valid() && is_all(value.at("whole").tensor(), 7) &&
                counts_from(value.at("host").tensor()));
    filled(value.at("half").tensor(), 9);
    sender.say(*storage.id());
  }
  EXPECT_EQ(sender.wait(), 0);
}

TEST_P(Sharing, AReceiverForwardsToAThirdAndBackToTheCreator) {
  std::optional<Tensor> original = make(bus, GetParam(), 4096, 1);
  const void* const address = original->data();
  const auto id = original->storage().id();
  bus.channel("to b").send(*original);
  Child second = Child::spawn([](Link& /*parent*/) {
    Bus own = connect();
    const Tensor slice = own.channel("to b").recv().tensor().slice(0, 1024, 2048);
    for (const char* name : {"to c", "to a", "to a"}) own.channel(name).send(slice, {.copy = Copy::never});
  });
  ASSERT_EQ(second.wait(), 0);
  Child third = Child::spawn([](Link& /*parent*/) { filled(connect().channel("to c").recv().tensor(), 2); });
  ASSERT_EQ(third.wait(), 0);

  EXPECT_EQ(bytes_on_gpu(*original), std::string(1024, 1) + std::string(1024, 2) + std::string(2048, 1));
  EXPECT_EQ(bus.channel("to a").recv().tensor().storage(), original->storage());
  // It is the same memory even for a creator that had let go of it.
  original.reset();
  const Tensor returned = bus.channel("to a").recv().tensor();
  EXPECT_EQ(returned.storage().id(), id);
  EXPECT_EQ(returned.as_strided({4096}, {1}, 0).data(), address);
}

TEST_P(Sharing, TheReaderSeesEachRoundOfABufferThatASlowStreamRefills) {
  static constexpr int rounds = 1000;
  const auto route_of = [](int round) {
    return all_routes.at(static_cast<std::size_t>(round) % all_routes.size());
  };
  Routes routes(bus);
  Child writer = spawn([](Link& parent) {
    Bus own = connect();
    Routes out(own, false);
    const Tensor buffer = make(own, hear_sort(parent), 64 << 10, 255);
    CUstream side = side_stream();
    for (int round = 0; round < rounds; ++round) {
      CUstream stream = round % 7 == 0 ? nullptr : side;
      queue_delay(stream);
      queue_fill(buffer, round % 251, stream);
      parent.say(out.send(static_cast<Route>(parent.hear_number()), buffer, stream));
      parent.hear();
    }
  });
  for (int round = 0; round < rounds; ++round) {
    writer.say(static_cast<int>(route_of(round)));
    ASSERT_TRUE(is_all(routes.receive(route_of(round), writer.hear()).tensor(), round % 251)) << round;
    writer.say();
  }
  EXPECT_EQ(writer.wait(), 0);
}

TEST_P(Sharing, MemoryIsNotGivenBackWhileAReceiversQueuedWorkCanReadIt) {
  const Child sender = spawn([](Link& parent) {
    Bus own = connect();
    own.channel("jobs").send(make(own, hear_sort(parent), 2 * mib, 3));
    parent.hear();
    for (int round = 0; round < 4; ++round) make(own, Sort::owned, 2 * mib, 0xEE);
    parent.say_and_hang();
  });
  const auto private_memory = gpu_memory(2 * mib);
  const Tensor result = wrap(private_memory.get(), {2 * mib}, DType::uint8, gpu0);
  std::optional<Tensor> received = bus.channel("jobs").recv().tensor();
  CUstream stream = side_stream();
  Gate gate(stream);
  queue_copy(result, *received, stream);
  received.reset();
  sender.say();
  sender.hear();
  EXPECT_EQ(bus.stats().storages, 1);
  gate.open();
  EXPECT_TRUE(is_all(result, 3));
  EXPECT_TRUE(storages_become(0));
}

TEST_P(Sharing, ItLivesUntilTheLastOfManyConsumersLetsGoAndThenItsMemoryReturns) {
  const std::int64_t before = free_gpu_bytes();
  const std::string ticket = bus.ticket(make(bus, GetParam(), 64 * mib, 5), {.uses = 5});
  std::vector<Child> consumers;
  for (const int uses : {1, 2, 1, 1}) {
    const Child& consumer = consumers.emplace_back(Child::spawn([](Link& parent) {
      Bus own = connect();
      const std::string text = parent.hear();
      std::vector<Tensor> views;
      for (auto left = parent.hear_number(); left > 0; --left) views.push_back(own.redeem(text).tensor());
      for (parent.say(); !views.empty(); views.pop_back()) {
        parent.hear();
        EXPECT_TRUE(is_all(views.back().slice(0, 0, mib), 5));
        parent.say();
      }
      parent.hear();
    }));
    consumer.say(ticket);
    consumer.say(uses);
    consumer.hear();
  }
  std::vector<std::size_t> order{0, 1, 1, 2, 3};
  std::ranges::shuffle(order, std::mt19937(1));
  for (const std::size_t next : order) {
    make(bus, GetParam(), 64 * mib, 0xEE);
    consumers[next].say();
    consumers[next].hear();
  }
  // They are all still running, so this is by their releases.
  EXPECT_TRUE(storages_become(0));
  consumers.clear();
  EXPECT_TRUE(gpu_memory_returns_to(before));
}

TEST_P(Sharing, FiveHundredSyncsLeaveMemoryFlatThoughEveryTenthIsNeverOpened) {
  const Child engine = Child::spawn([](Link& parent) {
    Bus own = connect();
    for (std::string ticket; !(ticket = parent.hear()).empty(); parent.say()) {
      EXPECT_TRUE(is_all(own.redeem(ticket).tensor().slice(0, 0, 64), 1));
    }
  });
  std::int64_t warm = 0;
  std::int64_t least_free = std::numeric_limits<std::int64_t>::max();
  for (int sync = 0; sync < 500; ++sync) {
    const std::string ticket =
        bus.ticket(make(bus, GetParam(), 4 * mib, 1), {.ttl = sync % 20 == 9 ? Timeout(1ms) : forever});
    if (sync % 20 == 19) bus.cancel(ticket);
    if (sync % 10 == 9) continue;
    engine.say(ticket);
    engine.hear();
    if (sync == 0) warm = free_gpu_bytes();
    least_free = std::min(least_free, free_gpu_bytes());
  }
  // A leak of every tenth alone would be 200 MiB.
  EXPECT_LE(warm - least_free, 100 * mib);
  EXPECT_TRUE(storages_become(0));
  EXPECT_TRUE(gpu_memory_returns_to(warm));
}

TEST_P(Sharing, TwentyThousandViewsOpenEachOfTheirBlocksOnce) {
  const Child trainer = spawn([](Link& parent) {
    Bus own = connect();
    const Sort sort = hear_sort(parent);
    Dict weights;
    for (int block = 0; block < 100; ++block) {
      const auto memory = sort == Sort::borrowed ? gpu_memory(2 * mib) : nullptr;
      for (int view = 0; view < 200; ++view) {
        weights.set(std::to_string(200 * block + view),
                    memory ? own.borrow(memory.get() + 512 * view, {512}, DType::uint8, memory)
                           : own.empty({512}, DType::uint8, gpu0));
      }
    }
    filled(weights.at("19999").tensor(), 8);
    for (int round = 0; round < 2; ++round) own.channel("weights").send(weights);
    parent.say_and_hang();
  });
  trainer.hear();
  const auto before = count_of("opens");
  const Value first = bus.channel("weights").recv();
  const auto after_first = count_of("opens");
  const Value second = bus.channel("weights").recv();
  EXPECT_EQ(count_of("opens"), after_first);
  EXPECT_LE(bus.stats().segments, 100);
  EXPECT_EQ(after_first.value_or(0) - before.value_or(0), before ? bus.stats().segments : 0);
  EXPECT_EQ(bus.stats().storages, 20000);
  EXPECT_EQ(first.at("19999").tensor().storage(), second.at("19999").tensor().storage());
  EXPECT_TRUE(is_all(second.at("19999").tensor(), 8));
}

TEST_P(Sharing, AForkedChildIsToldThatItCannotUseItAndDoesNotKeepIt) {
  std::optional<Tensor> weights = make(bus, GetParam(), 2 * mib, 4);
  bus.put("weights", *weights);
  const Tensor batch = counting(bus, 64);
  Child worker = Child::fork([&](Link& parent) {
    EXPECT_FALSE(weights->storage().is_valid());
    EXPECT_FAILS(weights->data(), unavailable, "forked child");
    EXPECT_FAILS(bus.put("other", *weights), unavailable, "forked child");
    EXPECT_FAILS(bus.get("weights"), unavailable, "spawn or forkserver");
    EXPECT_FAILS(bus.empty({1}, DType::uint8, gpu0), unavailable, "spawn or forkserver");
    parent.say();
    parent.hear();
    weights.reset();
    EXPECT_TRUE(counts_from(bus.share(batch).tensor()));
    EXPECT_EQ(bus.stats().storages, 1);
  });
  worker.hear();
  EXPECT_TRUE(is_all(*weights, 4));
  weights.reset();
  bus.delete_name("weights");
  EXPECT_TRUE(storages_become(1));
  worker.say();
  EXPECT_EQ(worker.wait(), 0);
}

TEST_P(Sharing, ItOutlivesTheBroker) {
  const Child sender = spawn([](Link& parent) {
    Bus own = connect();
    own.channel("jobs").send(make(own, hear_sort(parent), 2 * mib, 6));
    parent.hear();
    EXPECT_FAILS(own.stats(), broker_lost, "");
    parent.say_and_hang();
  });
  const Tensor received = bus.channel("jobs").recv().tensor();
  broker.kill();
  sender.say();
  sender.hear();
  EXPECT_TRUE(is_all(received, 6));
}

// Runs the body as pid 1, with an IPC namespace of its own.
[[noreturn]] void in_container(const Link& parent, const std::function<void()>& body) {
  const bool is_allowed = unshare(CLONE_NEWPID | CLONE_NEWIPC) == 0;
  parent.say(is_allowed ? 1 : 0);
  _exit(!is_allowed ? 0 : Child::fork([&](Link& /*unused*/) {
                            EXPECT_EQ(getpid(), 1);
                            body();
                          }).wait());
}

TEST_P(Sharing, BetweenContainersItIsSharedOrLoudlyRefused) {
  Child sender = spawn([](Link& parent) {
    const Sort sort = hear_sort(parent);
    in_container(parent, [&] {
      Bus own = connect();
      const Tensor sent = make(own, sort, 2 * mib, 1);
      own.put("weights", sent);
      EXPECT_TRUE(is_all(sent, static_cast<int>(parent.hear_number())));
    });
  });
  if (sender.hear_number() == 0) GTEST_SKIP() << "this user cannot make namespaces";
  Child receiver = spawn([](Link& parent) {
    const Sort sort = hear_sort(parent);
    in_container(parent, [&] {
      Bus own = connect();
      const Tensor mine = make(own, sort, 2 * mib, 3);
      try {
        const Tensor theirs = own.get("weights", forever).tensor();
        EXPECT_TRUE(is_all(theirs, 1) && is_all(mine, 3));
        filled(theirs, 2);
        parent.say(2);
      } catch (const Error& refusal) {
        EXPECT_TRUE(sort == Sort::borrowed && !count_of("opens"));
        EXPECT_THAT(refusal.what(), HasSubstr("container"));
        parent.say(1);
      }
    });
  });
  receiver.hear();
  sender.say(receiver.hear());
  EXPECT_EQ(receiver.wait(), 0);
  EXPECT_EQ(sender.wait(), 0);
}

INSTANTIATE_TEST_SUITE_P(Cuda, Sharing, ::testing::Values(Sort::owned, Sort::borrowed),
                         [](const auto& test) { return test.param == Sort::owned ? "Owned" : "Borrowed"; });

}  // namespace
}  // namespace tensorbus::testing
