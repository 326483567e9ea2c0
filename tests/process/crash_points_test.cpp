// One short history, with the broker killed at each of its steps in turn.
#include <sys/syscall.h>

#include <random>

#include "proto/limits.h"
#include "proto/segment_file.h"
#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"
#include "tests/support/saboteur.h"

namespace tensorbus::testing {
namespace {

// Those whose effects another process can see. All the rest of a turn lies between two of them.
bool is_step(long system_call) {
  constexpr std::array steps{SYS_accept,   SYS_accept4,   SYS_recvmsg,   SYS_recvmmsg,    SYS_sendmsg,
                             SYS_sendmmsg, SYS_fallocate, SYS_ftruncate, SYS_memfd_create};
  return std::ranges::find(steps, system_call) != steps.end();
}

void work_for_the_parent(Bus& bus, Channel& jobs, const std::string& ticket) {
  Channel results = bus.channel("results");
  for (std::int64_t job = 0; job < 3; ++job) {
    EXPECT_TRUE(counts_from(jobs.recv(patience).tensor(), job));
    results.send(counting(bus, 4096, 10 + job));
  }
  EXPECT_FAILS(jobs.recv(patience), closed, "is finished");
  EXPECT_TRUE(counts_from(bus.redeem(ticket).tensor(), 20));
  bus.publish("news", 30);
}

// It has a greeting, descriptors both ways, a fork, waits on both sides, a frame of many reads and an exit.
void live_through_a_history(const Broker& broker) {
  Bus bus = broker.connect();
  Channel jobs = bus.channel("jobs", 1);
  Subscription news = bus.subscribe("news", {.overflow = Overflow::block});
  const std::string ticket = bus.ticket(counting(bus, 64, 20));
  Child worker = Child::fork([&](Link& /*parent*/) { work_for_the_parent(bus, jobs, ticket); });
  const std::uint64_t version = bus.put("name", List{counting(bus, 64, 40), Bytes(5000)}, {.readonly = true});
  for (std::int64_t job = 0; job < 3; ++job) jobs.send(counting(bus, 4096, job), patience);
  jobs.finish();
  EXPECT_EQ(worker.wait(), 0);

  Channel results = bus.channel("results");
  for (std::int64_t job = 0; job < 3; ++job)
    EXPECT_TRUE(counts_from(results.recv(no_wait).tensor(), 10 + job));
  EXPECT_EQ(news.recv(no_wait).integer(), 30);
  EXPECT_FALSE(results.try_recv() || news.try_recv());
  EXPECT_FAILS(bus.redeem(ticket), not_found, "used up");
  EXPECT_EQ(version, 1);
  EXPECT_TRUE(counts_from(bus.get("name").at(0).tensor(), 40));
  bus.delete_name("name");
}

// It has an answer, a stream, a cancellation, a lease, an owned channel, and a worker that dies with both.
void work_through_a_history(const Broker& broker) {
  Bus bus = broker.connect();
  Channel jobs = bus.channel("jobs", {.owned = true});
  Service service = bus.service("s");
  jobs.send(counting(bus, 64, 7));
  Child worker = Child::fork([&](Link& /*parent*/) {
    const Lease job = jobs.lease(patience);
    for (Request& request : bus.serve("s")) {
      if (request.value().kind() == Value::Kind::none) _exit(EXIT_SUCCESS);
      if (request.value().kind() == Value::Kind::integer) request.send(1);
      request.reply(request.value());
    }
  });
  for (std::int64_t number = 0; number < 4; ++number)
    EXPECT_TRUE(counts_from(service.call(counting(bus, 64, number), {patience}).tensor(), number));
  service.stream(counting(bus, 64));
  std::int64_t expected = 0;
  for (const Value& part : service.stream(2, {patience})) EXPECT_EQ(part.integer(), ++expected);
  EXPECT_EQ(expected, 2);
  EXPECT_FAILS(service.call({}, {patience}), worker_lost, "had the request");
  EXPECT_EQ(worker.wait(), 0);
  Lease again = jobs.lease(patience);
  EXPECT_TRUE(again.attempt() == 2 && counts_from(again.value().tensor(), 7));
  again.done();
}

// False if the plan did not get to kill that many.
bool survives(unsigned kills, const Saboteur::Plan& plan,
              void (*history)(const Broker&) = live_through_a_history) {
  Broker broker;
  const pid_t keeper = broker.keeper().pid();
  await_rest(keeper);
  const std::size_t descriptors = open_descriptors(keeper);
  std::optional<Saboteur> saboteur(std::in_place, keeper, broker.pid(), plan);
  history(broker);
  EXPECT_TRUE(eventually([&] { return open_descriptors(keeper) == descriptors; }));
  const bool has_killed = saboteur->kills() == kills;
  saboteur.reset();
  const Stats stats = broker.connect().stats();
  EXPECT_EQ(stats.storages + stats.segments + stats.tickets + stats.reserved_bytes, 0);
  return has_killed && !::testing::Test::HasFailure();
}

void crash_at_each_step_of(void (*history)(const Broker&)) {
  unsigned step = 0;
  const auto plan = [&step] {
    return [left = step](long system_call) mutable {
      return is_step(system_call) && left-- == 0 ? std::optional(0U) : std::nullopt;
    };
  };
  while (survives(1, plan(), history)) ++step;
  EXPECT_GT(step, 150);
  EXPECT_FALSE(::testing::Test::HasFailure()) << "at step " << step;
}

TEST(CrashPoints, BeforeAndAfterEachSystemCall) { crash_at_each_step_of(live_through_a_history); }

TEST(CrashPoints, TheSameInCallsAndLeases) { crash_at_each_step_of(work_through_a_history); }

TEST(CrashPoints, AtInstructionsBetweenThem) {
  std::mt19937 random(1);
  unsigned kills = 0;
  for (int round = 0; round < 60; ++round) {
    const auto instructions = static_cast<unsigned>(random() % 8000);
    kills +=
        survives(1,
                 [instructions, left = random() % 150](long system_call) mutable {
                   return is_step(system_call) && left-- == 0 ? std::optional(instructions) : std::nullopt;
                 })
            ? 1U
            : 0U;
  }
  EXPECT_GT(kills, 50);
}

TEST(CrashPoints, AndAgainAtEachStepOfTheRecovery) {
  for (unsigned second = 0; second < 40; ++second) {
    EXPECT_TRUE(survives(2, [first = 60 + 2 * second, second, step = 0U](long system_call) mutable {
      if (!is_step(system_call)) return std::optional<unsigned>();
      ++step;
      return step == first || step == first + 1 + second ? std::optional(0U) : std::nullopt;
    })) << second;
  }
}

TEST(CrashPoints, ManyKillsInARowBeforeABrokerIsReadyLoseNothing) {
  Broker broker;
  Bus bus = broker.connect();
  bus.channel("jobs").send(1);
  const Saboteur saboteur(broker.keeper().pid(), broker.pid(), [left = 11](long system_call) mutable {
    return system_call == SYS_execve && left-- > 0 ? std::optional(0U) : std::nullopt;
  });
  broker.crash();
  EXPECT_EQ(saboteur.kills(), 11);
  EXPECT_EQ(bus.channel("jobs").recv(no_wait).integer(), 1);
}

TEST(CrashPoints, ARequestThatKillsEveryBrokerEndsOnlyItsOwnConnection) {
  Broker broker;
  Bus bus = broker.connect();
  const Tensor kept = counting(bus, 64, 1);
  bus.channel("jobs").send(kept);
  RawClient poisoner(broker.socket());
  // The broker makes this call only to check a new segment.
  const Saboteur saboteur(broker.keeper().pid(), broker.pid(), [](long system_call) {
    return system_call == SYS_fstatfs ? std::optional(0U) : std::nullopt;
  });
  wire::Request request;
  request.mutable_add_segment();
  poisoner.try_post(request, std::make_shared<base::Fd>(proto::create_segment_file(
                                 proto::piece_bytes, proto::SegmentState::writable)));
  EXPECT_THAT(poisoner.farewell(), HasSubstr("crashed 3 times in one of its requests"));
  EXPECT_EQ(bus.activity().crashes, 3);
  EXPECT_EQ(bus.channel("jobs").recv(no_wait).tensor().storage(), kept.storage());
}

}  // namespace
}  // namespace tensorbus::testing
