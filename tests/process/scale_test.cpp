#include <fcntl.h>
#include <deque>

#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

using Scale = BusTest;

// The broker, and each child that calls limit_descriptors, runs as a user other than root.
class FewDescriptors : public BusTest {
 protected:
  static constexpr int limit = 256;

  FewDescriptors() : BusTest({.descriptor_limit = limit}) {}

  // One process makes the storages and another keeps them all.
  void share_and_keep(std::int64_t count, std::int64_t bytes) {
    const Child maker = Child::spawn([](Link& parent) {
      limit_descriptors(limit);
      Bus own = connect();
      Channel labels = own.channel("labels");
      const std::int64_t total = parent.hear_number();
      const std::int64_t size = parent.hear_number();
      for (std::int64_t label = 0; label < total; ++label) labels.send(counting(own, size, label));
      labels.finish();
      parent.say_and_hang();
    });
    const Child keeper = Child::spawn([](Link& parent) {
      limit_descriptors(limit);
      Channel labels = connect().channel("labels");
      std::vector<Tensor> kept;
      for (const std::int64_t total = parent.hear_number(); std::ssize(kept) < total;) {
        for (const Value& label : labels.recv_many(64, patience)) kept.push_back(label.tensor());
      }
      std::int64_t expected = 0;
      EXPECT_TRUE(
          std::ranges::all_of(kept, [&](const Tensor& label) { return counts_from(label, expected++); }));
      parent.say_and_hang();
    });
    maker.say(count);
    maker.say(bytes);
    keeper.say(count);
    maker.hear();
    keeper.hear();
    EXPECT_EQ(bus.stats().storages, count);
    for (const pid_t pid : {maker.pid(), keeper.pid()}) EXPECT_LE(open_descriptors(pid), 24);
    // The broker has each client's mark too.
    await_rest(broker.pid());
    EXPECT_LE(open_descriptors(broker.pid()), 25 + bus.stats().clients);
    // The maker's first three segments have 8, 32 and 128 MiB.
    EXPECT_EQ(mapped_segments(keeper.pid()), count * bytes <= 8 * mib ? 1 : 3);
  }

  // Each readonly name is a segment.
  void put_sealed(int first, int count) {
    const Tensor tensor = counting(bus, 64);
    for (int index = first; index < first + count; ++index)
      bus.put(std::to_string(index), tensor, {.readonly = true});
  }

  // No one client may have more than half of the descriptors.
  void put_sealed_elsewhere(int first, int count) {
    EXPECT_EQ(Child::fork([&](Link& /*parent*/) { put_sealed(first, count); }).wait(), 0);
  }
};

TEST_F(FewDescriptors, KeepTwentyThousandOneElementTensors) { share_and_keep(20'000, 8); }

TEST_F(FewDescriptors, KeepTwoHundredThousandStorages) { share_and_keep(200'000, 256); }

TEST_F(FewDescriptors, ABrokerThatRunsOutSaysSoAndRecovers) {
  put_sealed_elsewhere(limit, limit / 2 - 1);
  EXPECT_FAILS(put_sealed(0, limit), unavailable, "raise its limit on open files");
  Child latecomer =
      Child::spawn([](Link& /*parent*/) { EXPECT_FAILS(connect(), unavailable, "out of file descriptors"); });
  EXPECT_EQ(latecomer.wait(), 0);

  std::optional<Tensor> tensor = counting(bus, 4096, 7);
  Child orphan = Child::fork([&](Link& parent) {
    parent.hear();
    EXPECT_TRUE(counts_from(*tensor, 7));
  });
  tensor.reset();
  scribble(bus, 4096);
  orphan.say();
  EXPECT_EQ(orphan.wait(), 0);

  for (const NameInfo& info : bus.names()) bus.delete_name(info.name);
  EXPECT_TRUE(eventually([&] { return open_descriptors(broker.pid()) < 24; }));
  EXPECT_NO_THROW(put_sealed(0, 10));
}

TEST_F(FewDescriptors, AReceiverThatRunsOutLosesNothing) {
  bus.channel("jobs").send(counting(bus, 64));
  bus.put("ticket", bus.ticket(counting(bus, 64)));
  Child receiver = Child::spawn([](Link& /*parent*/) {
    limit_descriptors(limit);
    Bus own = connect();
    const std::string ticket = own.get("ticket").string();
    Channel jobs = connect().channel("jobs");
    std::vector<base::Fd> filler;
    while (filler.emplace_back(dup(STDERR_FILENO))) continue;
    EXPECT_FAILS(jobs.recv(), unavailable, "Too many open files");
    EXPECT_FAILS(own.redeem(ticket), unavailable, "Too many open files");
    filler.clear();
    EXPECT_TRUE(counts_from(own.redeem(ticket).tensor()));
    EXPECT_TRUE(counts_from(jobs.recv(no_wait).tensor()));
  });
  EXPECT_EQ(receiver.wait(), 0);
}

TEST_F(FewDescriptors, ClientsThatNeverReadCannotUseUpThoseInFlight) {
  put_sealed_elsewhere(0, 75);
  put_sealed(75, 75);
  List everything;
  for (const NameInfo& info : bus.names()) everything.push_back(bus.get(info.name));
  bus.put("everything", everything);
  wire::Request request;
  request.mutable_get()->set_name("everything");
  std::vector<RawClient> deaf;
  while (deaf.size() < 4) deaf.emplace_back(broker.socket()).try_post(request);
  bus.stats();
  Child reader = Child::spawn([](Link& /*parent*/) {
    limit_descriptors(32);
    EXPECT_TRUE(counts_from(connect().get("everything").at(149).tensor()));
  });
  EXPECT_EQ(reader.wait(), 0);
}

TEST_F(Scale, AValueMayHaveAMillionTensors) {
  const Tensor base = counting(bus, 8'000'000);
  List views;
  for (std::int64_t index = 0; index < base.numel(); ++index)
    views.emplace_back(base.as_strided({}, {}, index));
  bus.put("views", std::move(views));
  const Value back = bus.get("views", patience);
  ASSERT_EQ(back.list().size(), 1'000'000);
  EXPECT_EQ(*back.at(999'999).tensor().data<std::int64_t>(), 999'999);
}

TEST_F(Scale, AllocatingViewingAndSendingNeedNoRoundTrip) {
  Channel jobs = bus.channel("jobs");
  const Tensor first = counting(bus, 64);
  broker.stop();
  for (int job = 0; job < 50; ++job) jobs.send(counting(bus, 4096, job).view({2, -1}).select(0, 0));
  broker.resume();
  EXPECT_EQ(jobs.recv_many(64, no_wait).size(), 50);
}

TEST_F(Scale, TheHundredthLargeSendTakesNoFreshMemory) {
  const Child receiver = Child::spawn([](Link& parent) {
    Channel batches = connect().channel("batches");
    while (true) {
      batches.recv();
      parent.say();
    }
  });
  const Bytes batch(64 * mib);
  Channel batches = bus.channel("batches");
  const auto faults_of_a_send = [&] {
    const std::uint64_t before = page_faults();
    batches.send(wrap(batch.data(), {64 * mib}, DType::uint8));
    const std::uint64_t faults = page_faults() - before;
    receiver.hear();
    bus.stats();
    return faults;
  };
  const std::uint64_t pieces = 32;
  EXPECT_GE(faults_of_a_send(), pieces);
  for (int send = 2; send < 99; ++send) faults_of_a_send();
  EXPECT_LT(std::min(faults_of_a_send(), faults_of_a_send()), pieces);
  EXPECT_EQ(bus.stats().reserved_bytes, 64 * mib);
}

TEST_F(Scale, AReplyDoesNotWakeTheThreadsThatWaitForOthers) {
  constexpr std::size_t threads = 50;
  constexpr std::uint64_t calls = 500;
  Channel idle = bus.channel("idle");
  std::deque<WaitingThread> waiting;
  while (waiting.size() < threads) waiting.emplace_back(bus, [&] { idle.recv(); });
  const std::uint64_t before = cpu_use(getpid()).wake_ups;
  for (std::uint64_t call = 0; call < calls; ++call) bus.stats();
  EXPECT_LT(cpu_use(getpid()).wake_ups - before, 10 * calls);
  for (std::size_t thread = 0; thread < threads; ++thread) idle.send(0);
}

TEST_F(Scale, WaitingReadersNeverWakeUntilThereIsAValue) {
  std::vector<Child> readers;
  while (readers.size() < 8) {
    readers.push_back(Child::spawn([](Link& parent) {
      Subscription news = connect().subscribe("news", {.overflow = Overflow::drop_oldest});
      parent.say();
      parent.say(news.recv(1h).integer());
    }));
    readers.back().hear();
  }
  const auto wake_ups = [&] {
    std::uint64_t count = cpu_use(broker.pid()).wake_ups;
    for (const Child& reader : readers) count += cpu_use(reader.pid()).wake_ups;
    return count;
  };
  EXPECT_TRUE(eventually([&] {
    const std::uint64_t before = wake_ups();
    std::this_thread::sleep_for(1500ms);
    return wake_ups() == before;
  }));
  bus.publish("news", 7);
  for (const Child& reader : readers) EXPECT_EQ(reader.hear_number(), 7);
}

}  // namespace
}  // namespace tensorbus::testing
