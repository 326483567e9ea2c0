#include <sys/socket.h>
#include <sys/un.h>
#include <csignal>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Fork = BusTest;

// A forked child that checks the tensor when it is told to. It makes no call before that.
Child fork_checker(const std::optional<Tensor>& tensor, std::int64_t first) {
  return Child::fork([&](Link& parent) {
    parent.hear();
    EXPECT_TRUE(counts_from(*tensor, first));
  });
}

// The one descriptor of this process whose peer has a path.
int socket_to_broker() {
  for (int descriptor = STDERR_FILENO + 1; descriptor < 100; ++descriptor) {
    sockaddr_un peer{};
    socklen_t size = sizeof peer;
    if (getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
        std::string_view(peer.sun_path).ends_with("/bus.sock")) {
      return descriptor;
    }
  }
  return -1;
}

TEST_F(Fork, TheParentNeverRecyclesBytesUnderItsChild) {
  for (const bool sent_before : {false, true}) {
    std::optional<Tensor> tensor = counting(bus, mib, 7);
    if (sent_before) bus.cancel(bus.ticket(*tensor));
    Child child = fork_checker(tensor, 7);
    tensor.reset();
    scribble(bus, mib);
    child.say();
    EXPECT_EQ(child.wait(), 0);
    EXPECT_EQ(bus.stats().storages, 0);
  }
}

TEST_F(Fork, NorDoesTheProcessThatTheParentGotTheTensorFrom) {
  Child owner = Child::spawn([](Link& parent) {
    Bus own = connect();
    own.channel("channel").send(counting(own, mib, 7));
    parent.hear();
    scribble(own, mib);
  });
  std::optional<Tensor> tensor = bus.channel("channel").recv(patience).tensor();
  Child child = fork_checker(tensor, 7);
  tensor.reset();
  bus.stats();
  owner.say();
  EXPECT_EQ(owner.wait(), 0);
  EXPECT_EQ(bus.stats().storages, 1);
  child.say();
  EXPECT_EQ(child.wait(), 0);
}

TEST_F(Fork, AChildsDropsAndAllocationsLeaveTheParentsTensorsAlone) {
  scribble(bus, mib);
  std::optional<Tensor> tensor = counting(bus, mib, 7);
  const Child child = Child::fork([&](Link& parent) {
    tensor.reset();
    parent.hear();
    scribble(bus, mib);
    parent.say(bus.empty({1}, DType::int8).storage().id().value());
  });
  const Tensor later = counting(bus, mib, 8);
  child.say();
  EXPECT_NE(child.hear().substr(0, 16), later.storage().id().value().substr(0, 16));
  EXPECT_TRUE(counts_from(*tensor, 7));
  EXPECT_TRUE(counts_from(later, 8));
}

TEST_F(Fork, AChildUsesWhatItInherited) {
  const Tensor real = bus.zeros({2}, DType::int64);
  const Tensor meta = bus.empty({2}, DType::int64, Device::meta());
  Channel channel = bus.channel("channel", 2);
  Subscription topic = bus.subscribe("topic", {.overflow = Overflow::drop_oldest});
  bus.publish("topic", 1);
  channel.send(real);
  const int readable = channel.native_handle();
  Child child = Child::fork([&](Link& /*parent*/) {
    await_readable(readable, "the inherited channel");
    EXPECT_EQ(channel.recv(patience).tensor().storage(), real.storage());
    real.data<std::int64_t>()[1] = 5;
    channel.send(List{real, meta});
    bus.publish("topic", 2);
    EXPECT_EQ(connect().stats().clients, 2);
    EXPECT_FAILS(topic.try_recv(), closed, "closed");
  });
  ASSERT_EQ(child.wait(), 0);
  const Value back = channel.recv(no_wait);
  EXPECT_EQ(back.at(0).tensor().storage(), real.storage());
  EXPECT_EQ(back.at(1).tensor().storage(), meta.storage());
  EXPECT_THAT(elements(real), ElementsAre(0, 5));
  EXPECT_EQ(topic.recv_many(4, no_wait).size(), 2);
}

TEST_F(Fork, AChildsReleaseReachesTheBrokerThoughItNeverCalls) {
  std::optional<Tensor> tensor = counting(bus, 64);
  const Child child = Child::fork([&](Link& parent) {
    tensor.reset();
    parent.say_and_hang();
  });
  tensor.reset();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Fork, AChildDoesNotHideItsParentsDeathAndAGrandchildOutlivesBoth) {
  Child ancestor = Child::spawn([](Link& test) {
    Bus own = connect();
    const Tensor inherited = counting(own, 4 * mib, 7);
    Child child = Child::fork([&](Link& /*parent*/) {
      if (fork() != 0) return;
      test.hear();
      test.say(counts_from(inherited, 7) ? "whole" : "damaged");
    });
    child.wait();
    const Tensor later = counting(own, 32 * mib);
    test.say_and_hang();
  });
  ancestor.hear();
  EXPECT_EQ(bus.stats().reserved_bytes, 36 * mib);
  ancestor.kill();
  EXPECT_EQ(bus.stats().reserved_bytes, 4 * mib);
  EXPECT_EQ(bus.stats().clients, 2);
  ancestor.say();
  EXPECT_EQ(ancestor.hear(), "whole");
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Fork, TheChildsHoldsCountEvenIfTheBrokerHearsOfThemLate) {
  Child parent = Child::spawn([](Link& test) {
    Bus own = connect();
    const Tensor inherited = counting(own, 4 * mib, 7);
    test.say();
    test.hear();
    if (fork() != 0) std::ignore = raise(SIGKILL);
    test.hear();
    test.say(counts_from(inherited, 7) ? "whole" : "damaged");
    _exit(0);
  });
  parent.hear();
  broker.stop();
  parent.say();
  parent.wait();
  broker.resume();
  EXPECT_EQ(bus.stats().live_bytes, 4 * mib);
  parent.say();
  EXPECT_EQ(parent.hear(), "whole");
}

TEST_F(Fork, AnExecEndsTheChildsHolds) {
  std::optional<Tensor> tensor = counting(bus, 64);
  const Child child = Child::fork([](Link& /*parent*/) { execlp("sleep", "sleep", "300", nullptr); });
  tensor.reset();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Fork, WithNoBrokerNothingIsReused) {
  std::optional<Tensor> tensor = counting(bus, 4 * mib, 7);
  broker.kill();
  Child child = fork_checker(tensor, 7);
  tensor.reset();
  EXPECT_FAILS(scribble(bus, 4 * mib), broker_lost, "");
  EXPECT_TRUE(eventually([] { return mapped_segments(getpid()) == 0; }));
  child.say();
  EXPECT_EQ(child.wait(), 0);
}

TEST_F(Fork, WithNoDescriptorToSpareTheChildsTensorsStayWholeUntilItEnds) {
  Child parent = Child::spawn([](Link& test) {
    Bus own = connect();
    std::optional<Tensor> tensor = counting(own, 4 * mib, 7);
    limit_descriptors(64);
    std::vector<base::Fd> filler;
    while (filler.emplace_back(dup(STDERR_FILENO))) continue;
    if (fork() == 0) {
      test.hear();
      test.say(counts_from(*tensor, 7) ? "whole" : "damaged");
      _exit(0);
    }
    filler.clear();
    tensor.reset();
    scribble(own, 4 * mib);
  });
  EXPECT_EQ(parent.wait(), 0);
  EXPECT_EQ(bus.stats().reserved_bytes, 4 * mib);
  parent.say();
  EXPECT_EQ(parent.hear(), "whole");
  EXPECT_TRUE(
      eventually([&] { return bus.stats().reserved_bytes + segment_memory_bytes(broker.pid()) == 0; }));
}

TEST_F(Fork, AParentThatLostItsConnectionStillPassesOnItsHolds) {
  Child parent = Child::spawn([](Link& test) {
    Bus own = connect();
    const Tensor inherited = counting(own, 4 * mib, 7);
    // Nonsense on the library's socket gets this process expelled.
    const int socket = socket_to_broker();
    ASSERT_EQ(write(socket, "nonsense", 8), 8);
    EXPECT_FAILS(own.stats(), broker_lost, "the broker ended this connection");
    if (fork() != 0) _exit(0);
    test.hear();
    test.say(counts_from(inherited, 7) ? "whole" : "damaged");
    _exit(0);
  });
  parent.wait();
  EXPECT_EQ(bus.stats().reserved_bytes, 4 * mib);
  parent.say();
  EXPECT_EQ(parent.hear(), "whole");
  EXPECT_TRUE(eventually([&] { return bus.stats().reserved_bytes == 0; }));
}

TEST_F(Fork, WhileOtherThreadsWaitAllocateAndSeal) {
  Channel silent = bus.channel("silent");
  const WaitingThread waiter(bus, [&] { EXPECT_EQ(silent.recv(patience).integer(), 1); });
  std::jthread busy([&](const std::stop_token& stop) {
    Channel loop = bus.channel("loop");
    for (std::int64_t round = 0; !stop.stop_requested(); ++round) {
      loop.send(counting(bus, 4096, round));
      bus.put("sealed", loop.recv(), {.readonly = true});
      ASSERT_TRUE(counts_from(bus.get("sealed").tensor(), round));
    }
  });
  for (int round = 0; round < 40; ++round) {
    std::optional<Tensor> tensor = counting(bus, 4096, round);
    Child child = Child::fork([&](Link& parent) {
      parent.hear();
      EXPECT_TRUE(counts_from(*tensor, round));
      EXPECT_TRUE(counts_from(bus.redeem(bus.ticket(counting(bus, 64))).tensor()));
    });
    tensor.reset();
    scribble(bus, 4096);
    child.say();
    ASSERT_EQ(child.wait(), 0);
  }
  busy = {};
  silent.send(1);
  bus.delete_name("sealed");
  EXPECT_TRUE(storages_become(0));
}

}  // namespace
}  // namespace tensorbus::testing
