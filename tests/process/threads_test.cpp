#include <atomic>
#include <csignal>
#include <future>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Threads = BusTest;

TEST_F(Threads, OneThreadsWaitHoldsUpNoOthersCalls) {
  Channel first = bus.channel("first");
  Channel second = bus.channel("second");
  const WaitingThread poller(bus, [&] { EXPECT_EQ(first.recv().integer(), 1); });
  {
    const WaitingThread follower(bus, [&] { EXPECT_EQ(second.recv().bytes().size(), 4 * mib); });
    bus.put("name", counting(bus, 4 * mib));
    EXPECT_TRUE(counts_from(bus.get("name").tensor()));
    second.send(Bytes(4 * mib));
  }
  const WaitingThread heir(bus, [&] { EXPECT_EQ(second.recv().integer(), 2); });
  first.send(1);
  second.send(2);
}

TEST_F(Threads, ShareOneHandle) {
  constexpr int each = 500;
  Channel jobs = bus.channel("jobs", 4);
  const Tensor shared = counting(bus, 64);
  bus.put("shared", counting(bus, 64, 9));
  std::atomic<std::int64_t> sum = 0;
  {
    std::vector<std::jthread> threads;
    for (int pair = 0; pair < 3; ++pair) {
      threads.emplace_back([&] {
        for (int job = 1; job <= each; ++job) jobs.send(List{job, counting(bus, 8L * job, job), shared});
      });
      threads.emplace_back([&] {
        for (int count = 0; count < each; ++count) {
          const Value job = jobs.recv(patience);
          EXPECT_TRUE(counts_from(job.at(1).tensor(), job.at(0).integer()));
          EXPECT_EQ(job.at(2).tensor().storage(), shared.storage());
          // Its object dies and is made again in several threads at once.
          const Value first = bus.get("shared");
          EXPECT_EQ(bus.get("shared").tensor().storage(), first.tensor().storage());
          sum += job.at(0).integer();
        }
      });
    }
  }
  EXPECT_EQ(sum, 3 * each * (each + 1) / 2);
  EXPECT_EQ(bus.stats().storages, 2);
}

TEST_F(Threads, ClosingAHandleEndsItsWaitsAndNoOthers) {
  Channel closing = bus.channel("jobs");
  Channel staying = bus.channel("jobs");
  const WaitingThread ended(bus, [&] { EXPECT_FAILS(closing.recv(), closed, "closed"); });
  const WaitingThread served(bus, [&] { EXPECT_EQ(staying.recv().integer(), 1); });
  closing.close();
  EXPECT_FAILS(closing.send(1), closed, "closed");
  staying.send(1);
}

TEST_F(Threads, AWaitThatWasClosedTakesNothingThatIsSentAfterwards) {
  Channel staying = bus.channel("jobs");
  for (int round = 0; round < 200; ++round) {
    Channel closing = bus.channel("jobs");
    {
      const WaitingThread ended(bus, [&] { EXPECT_FAILS(closing.recv(), closed, "closed"); });
      closing.close();
      staying.send(round);
    }
    ASSERT_TRUE(staying.try_recv());
  }
}

TEST_F(Threads, ClosingABusEndsItsWaitsAndSubscriptionsAndNoView) {
  Bus closing = connect();
  const Tensor view = counting(closing, 64);
  Subscription camera = closing.subscribe("camera", {.capacity = 1, .overflow = Overflow::block});
  {
    const WaitingThread getter(bus, [&] { EXPECT_FAILS(closing.get("name", forever), closed, "closed"); });
    const WaitingThread receiver(bus, [&] { EXPECT_FAILS(camera.recv(), closed, "closed"); });
    closing.close();
  }
  EXPECT_FAILS(closing.empty({1}, DType::int8), closed, "this Bus is closed");
  for (int frame = 0; frame < 3; ++frame)
    bus.publish("camera", view, {.timeout = no_wait, .copy = Copy::never});
  EXPECT_TRUE(counts_from(view));
}

TEST_F(Threads, ASignalDoesNotEndAWait) {
  Channel jobs = bus.channel("jobs");
  Child receiver = Child::spawn([](Link& parent) {
    struct sigaction action {};
    action.sa_handler = [](int /*signal*/) {};
    sigaction(SIGUSR1, &action, nullptr);
    Channel own = connect().channel("jobs");
    parent.say();
    EXPECT_EQ(own.recv().integer(), 1);
  });
  receiver.hear();
  await_waiting(bus, receiver.pid());
  kill(receiver.pid(), SIGUSR1);
  await_waiting(bus, receiver.pid());
  jobs.send(1);
  EXPECT_EQ(receiver.wait(), 0);
}

TEST_F(Threads, ASignalEndsAWaitThatAsksForThatWhicheverThreadReadsTheSocket) {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) {};
  sigaction(SIGUSR1, &action, nullptr);
  Channel jobs = bus.channel("jobs");
  const auto interrupt_a_wait = [&] {
    std::promise<pthread_t> waiter;
    std::atomic<bool> has_ended = false;
    const WaitingThread thread(bus, [&] {
      waiter.set_value(pthread_self());
      EXPECT_FAILS(jobs.recv(forever.or_signal()), timeout, "");
      has_ended = true;
    });
    const pthread_t target = waiter.get_future().get();
    // A signal that comes between two sleeps is allowed to go unnoticed.
    EXPECT_TRUE(eventually([&] { return has_ended || pthread_kill(target, SIGUSR1) != 0; }));
  };
  interrupt_a_wait();
  const WaitingThread poller(bus, [&] { EXPECT_EQ(jobs.recv().integer(), 1); });
  interrupt_a_wait();
  jobs.send(1);
}

}  // namespace
}  // namespace tensorbus::testing
