#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <csignal>
#include <random>

#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

using Isolation = BusTest;

void expect_service(Bus& bus, std::int64_t seed) {
  Channel mine = bus.channel("mine");
  mine.send(counting(bus, 4096, seed));
  ASSERT_TRUE(counts_from(mine.recv(patience).tensor(), seed));
}

bool is_whole(const Value& value) {
  return counts_from(value.tensor(), *value.tensor().data<const std::int64_t>());
}

// Uses every route until it is killed. It ends by itself only if it finds a wrong byte.
void use_everything(std::uint32_t seed) {
  std::mt19937 random(seed);
  Bus bus = connect();
  Channel shared = bus.channel("shared", 4);
  Subscription topic = bus.subscribe("topic", {.overflow = Overflow::drop_oldest});
  for (std::optional<Value> last; !last || is_whole(*last);) {
    Tensor tensor = counting(bus, std::int64_t{8} << (random() % 15), static_cast<std::int64_t>(random()));
    const auto choice = random() % 6;
    if (choice == 0) bus.put("name", tensor, {.readonly = random() % 2 == 0});
    if (choice == 1)
      last = bus.get_or_create("name", [&] { return tensor; }, {.tag = std::to_string(random() % 2)});
    if (choice == 2) bus.publish("topic", tensor);
    if (choice == 3) last = bus.redeem(bus.ticket(tensor, {.linger = no_wait}));
    if (choice == 4) last = topic.try_recv();
    if (choice == 5) last = shared.try_recv();
    if (choice == 5 && !last) shared.send(tensor);
  }
}

// Keeps three clients at work, and at each word from the test kills or stops one of them, wherever it is.
// It has no connection or thread itself, so that its forks are cheap.
void torment_clients(Link& test) {
  std::mt19937 random(1);
  const auto start_client = [&] {
    return Child::fork([seed = static_cast<std::uint32_t>(random())](Link& /*parent*/) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      use_everything(seed);
    });
  };
  std::array<std::optional<Child>, 3> clients{start_client(), start_client(), start_client()};
  while (test.hear() == "again") {
    std::this_thread::sleep_for(1us * (random() % 2000));
    std::optional<Child>& victim = clients[random() % clients.size()];
    if (random() % 4 == 0) {
      victim->stop();
    } else {
      EXPECT_EQ(victim->end(SIGKILL), 128 + SIGKILL);
      victim.emplace(start_client());
    }
    test.say();
  }
}

TEST_F(Isolation, AThousandKilledOrStoppedClientsStallNobodyAndLeaveNothing) {
  Channel shared = bus.channel("shared", 4);
  await_rest(broker.pid());
  const std::size_t descriptors = open_descriptors(broker.pid());
  Child tormentor = Child::spawn(torment_clients);
  for (int round = 0; round < 1000; ++round) {
    tormentor.say("again");
    expect_service(bus, round);
    if (const auto value = shared.try_recv()) {
      ASSERT_TRUE(is_whole(*value));
    }
    tormentor.hear();
  }
  tormentor.say("enough");
  EXPECT_EQ(tormentor.wait(), 0);
  bus.delete_channel("shared");
  bus.delete_name("name");
  EXPECT_TRUE(storages_become(0));
  EXPECT_EQ(bus.stats().segments, 1);
  EXPECT_TRUE(eventually([&] { return open_descriptors(broker.pid()) == descriptors + 1; }));
  EXPECT_THAT(broker.log(), IsEmpty());
}

TEST_F(Isolation, AKilledBrokerStartsAgainOverItsStaleSocket) {
  const Tensor old = counting(bus, 64);
  broker.kill();
  EXPECT_FAILS(connect(), broker_lost, "no broker listens at");
  broker.start();
  Bus fresh = connect();
  fresh.put("name", old);
  EXPECT_TRUE(counts_from(fresh.get("name").tensor()));
}

TEST_F(Isolation, ASenderThatStopsWithCreditOrHalfAFrameBlocksNoOther) {
  Channel jobs = bus.channel("jobs", 2);
  RawClient stuck(broker.socket());
  stuck.open_channel("jobs");
  stuck.send_bytes(std::string("\xff\xff\xff\x0f\0\0\0\0half", 12));
  const RawClient silent(broker.socket(), false);
  for (int job = 0; job < 10; ++job) {
    jobs.send(job, no_wait);
    EXPECT_EQ(jobs.recv(no_wait).integer(), job);
  }
}

TEST_F(Isolation, AClientThatFloodsAndNeverReadsIsPausedUntilItDoes) {
  bus.put("large", Bytes(mib));
  RawClient flooder(broker.socket());
  wire::Request request;
  request.mutable_get()->set_name("large");
  // Unchecked, the replies would take 10 GiB.
  int posted = 0;
  while (posted < 10'000 && flooder.try_post(request)) {
    if (++posted % 100 == 0) expect_service(bus, posted);
  }
  EXPECT_LT(posted, 10'000);
  for (int read = 0; read < 100; ++read) ASSERT_EQ(flooder.next_event().value().reply().bundles_size(), 1);
}

TEST_F(Isolation, RepliesTooLargeForTheJournalEndOnlyTheirOwnConnection) {
  RawClient greedy(broker.socket());
  wire::Request request;
  request.mutable_get()->set_name("large");
  request.mutable_get()->set_wait(true);
  for (int call = 0; call < 150; ++call) greedy.try_post(request);
  request.mutable_ping();
  greedy.call(request);
  bus.put("large", Bytes(16 * mib));
  EXPECT_TRUE(
      eventually([&] { return broker.log().find("does not read its replies") != std::string::npos; }));
  EXPECT_EQ(bus.activity().crashes, 0);
}

TEST_F(Isolation, AClientCannotWaitWithoutLimit) {
  RawClient greedy(broker.socket());
  wire::Request request;
  request.mutable_get()->set_name("absent");
  request.mutable_get()->set_wait(true);
  for (int call = 0; call < 4096; ++call) greedy.try_post(request);
  EXPECT_THAT(greedy.call(request).failure().message(), HasSubstr("at most 4096 calls waiting"));
  expect_service(bus, 0);
}

TEST_F(Isolation, OverwritingAllOfASegmentHarmsNoAllocator) {
  const Tensor kept = counting(bus, 64);
  bus.put("door", kept);
  EXPECT_EQ(Child::spawn([](Link& /*parent*/) {
              const Tensor door = connect().get("door").tensor();
              std::fill_n(static_cast<char*>(door.data()), 2 * mib, '\xff');
            }).wait(),
            0);
  for (int round = 0; round < 10; ++round) expect_service(bus, round);
}

}  // namespace
}  // namespace tensorbus::testing
