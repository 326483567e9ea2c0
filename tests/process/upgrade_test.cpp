// SIGHUP: the broker becomes the program on disk, and nothing is lost.
#include <csignal>
#include <thread>

#include "proto/bundle.h"
#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

namespace fs = std::filesystem;

using Upgrade = BusTest;

TEST_F(Upgrade, QueuesTicketsAndHandlesGoOnWithoutAnError) {
  Channel jobs = bus.channel("jobs", 3);
  Subscription camera = bus.subscribe("camera", {.capacity = 2, .overflow = Overflow::drop_oldest});
  const Tensor held = counting(bus, 4 * mib, 1);
  jobs.send(held);
  jobs.send(counting(bus, 4096, 2));
  for (const int frame : {1, 2, 3}) bus.publish("camera", frame);
  const std::string twice = bus.ticket(held, {.uses = 2});
  const std::string expiring = bus.ticket(1, {.ttl = 1s});
  bus.redeem(twice);
  const pid_t pid = broker.pid();
  const Stats before = bus.stats();

  broker.upgrade();
  broker.upgrade();
  EXPECT_EQ(broker.pid(), pid);
  const Stats after = bus.stats();
  EXPECT_EQ(std::tie(after.storages, after.live_bytes, after.reserved_bytes),
            std::tie(before.storages, before.live_bytes, before.reserved_bytes));
  jobs.send(3, no_wait);
  EXPECT_FAILS(jobs.send(4, no_wait), timeout, "is full");
  scribble(bus, 4096);
  EXPECT_EQ(jobs.recv(no_wait).tensor().storage(), held.storage());
  EXPECT_TRUE(counts_from(jobs.recv(no_wait).tensor(), 2));
  EXPECT_EQ(jobs.recv(no_wait).integer(), 3);
  EXPECT_EQ(camera.recv(no_wait).integer(), 2);
  EXPECT_EQ(camera.dropped(), 1);
  EXPECT_EQ(bus.redeem(twice).tensor().storage(), held.storage());
  EXPECT_FAILS(bus.redeem(twice), not_found, "used up");
  EXPECT_TRUE(eventually([&] { return bus.stats().tickets == 0; }));
  EXPECT_FAILS(bus.redeem(expiring), not_found, "expired");
  EXPECT_EQ(bus.activity().crashes, 0);
  EXPECT_THAT(broker.log(), IsEmpty());
}

TEST_F(Upgrade, WaitsKeepTheirOrderAndAMakerItsClaim) {
  Channel jobs = bus.channel("jobs");
  Channel full = bus.channel("full", 1);
  Channel watched = bus.channel("watched");
  const int readable = watched.native_handle();
  full.send(1);
  const WaitingThread first(bus, [&] { EXPECT_EQ(jobs.recv().integer(), 1); });
  const WaitingThread second(bus, [&] { EXPECT_EQ(jobs.recv().integer(), 2); });
  const WaitingThread sender(bus, [&] { full.send(2); });
  const WaitingThread getter(bus, [&] { EXPECT_EQ(bus.get("model", forever).integer(), 7); });
  bus.get_or_create("model", [&] {
    broker.upgrade();
    EXPECT_FAILS(bus.get_or_create("model", [] { return 8; }, {.timeout = no_wait}), timeout, "still making");
    return 7;
  });
  for (const int job : {1, 2}) jobs.send(job);
  for (const int job : {1, 2}) EXPECT_EQ(full.recv().integer(), job);
  watched.send(1);
  await_readable(readable, "a value");
}

TEST_F(Upgrade, MemoryIsStillReusedAndStillComesBack) {
  Child holder = Child::spawn([](Link& parent) {
    Bus own = connect();
    own.channel("jobs").send(counting(own, 8 * mib));
    const Tensor kept = counting(own, 8 * mib);
    parent.say_and_hang();
  });
  holder.hear();
  std::optional<Tensor> mine = counting(bus, 4 * mib);
  const void* const address = mine->data();
  bus.put("mine", *mine);
  broker.upgrade();
  mine.reset();
  bus.delete_name("mine");
  EXPECT_TRUE(storages_become(1));
  EXPECT_EQ(bus.empty({4 * mib}, DType::uint8).data(), address);
  holder.kill();
  EXPECT_TRUE(eventually([&] { return segment_memory_bytes(broker.pid()) <= 12 * mib; }));
  EXPECT_TRUE(counts_from(bus.channel("jobs").recv(no_wait).tensor()));
}

TEST_F(Upgrade, HalfAFrameAndUnreadRepliesWithDescriptorsGoOn) {
  constexpr int names = 20;
  RawClient slow(broker.socket());
  wire::Request request;
  for (int name = 0; name < names; ++name) {
    bus.put(std::to_string(name), List{counting(bus, 64), Bytes(mib / 8)}, {.readonly = true});
    request.mutable_get()->set_name(std::to_string(name));
    slow.try_post(request);
  }
  request.set_id(1000);
  const std::string payload = request.SerializeAsString();
  const proto::FrameHeader header{static_cast<std::uint32_t>(payload.size()), 0};
  slow.send_bytes({reinterpret_cast<const char*>(&header), sizeof header});
  broker.upgrade();
  slow.send_bytes(payload);
  int segments = 0;
  for (int replies = 0; replies <= names;) {
    const wire::Event event = slow.next_event().value();
    segments += event.has_segment() ? 1 : 0;
    replies += event.reply().bundles_size();
  }
  EXPECT_EQ(segments, names);
}

TEST_F(Upgrade, AStreamHasNoGapOrDuplicateThroughManyUpgrades) {
  Child producer = Child::spawn([](Link& /*parent*/) {
    Bus own = connect();
    Channel jobs = own.channel("jobs");
    for (std::int64_t job = 0;; ++job) {
      const Tensor tensor = counting(own, std::int64_t{64} << (job % 12), job);
      if (job % 16 == 0) own.put("sealed", tensor, {.readonly = true});
      jobs.send(tensor);
    }
  });
  Channel jobs = bus.channel("jobs");
  for (std::int64_t job = 0; job < 3000; ++job) {
    if (job % 200 == 0) broker.upgrade();
    ASSERT_TRUE(counts_from(jobs.recv().tensor(), job));
  }
  producer.kill();
  broker.crash();
  const Tensor sealed = bus.get("sealed").tensor();
  EXPECT_TRUE(counts_from(sealed, *sealed.data<const std::int64_t>()));
}

// The broker reads its clients in the order in which they came. While it answers the second's large gets, the
// first sends, and the third asks for what was sent.
TEST_F(Upgrade, WhatWasIssuedOrSentJustBeforeItIsFound) {
  bus.put("large", Bytes(4 * mib));
  RawClient sender(broker.socket());
  RawClient getter(broker.socket());
  RawClient asker(broker.socket());
  sender.open_channel("jobs");
  asker.open_channel("jobs");
  const std::jthread upgrading([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) broker.upgrade();
  });
  const std::jthread getting([&](const std::stop_token& stop) {
    wire::Request get;
    get.mutable_get()->set_name("large");
    while (!stop.stop_requested()) getter.call(get);
  });
  wire::Bundle none;
  proto::append_record(*none.mutable_nodes(), wire::Node());
  wire::Request ping;
  ping.mutable_ping();
  for (std::uint64_t round = 1; round <= 300; ++round) {
    wire::Request there;
    wire::Request back;
    if (round % 2 == 0) {
      there.mutable_issue()->mutable_token()->set_low(round);
      there.mutable_issue()->set_uses(1);
      *there.mutable_issue()->mutable_bundle() = none;
      back.mutable_redeem()->set_low(round);
    } else {
      there.mutable_send()->set_handle(1);
      *there.mutable_send()->mutable_bundle() = none;
      back.mutable_receive()->set_handle(1);
      back.mutable_receive()->set_most(1);
    }
    asker.try_post(ping);
    std::this_thread::sleep_for(std::chrono::microseconds(100 * (round % 30)));
    sender.notify(there);
    ASSERT_EQ(asker.call(back).bundles_size(), 1) << round;
  }
}

TEST(UpgradeOnDisk, TheNewProgramRunsAndABrokenOneIsRefused) {
  const TempFolder folder;
  const fs::path link = folder / "tensorbusd";
  const auto install = [&](const fs::path& target) {
    fs::remove(link);
    create_symlink(target, link);
  };
  install(program("tensorbusd"));
  Broker broker({.program = link});
  Bus bus = broker.connect();
  Channel jobs = bus.channel("jobs");
  jobs.send(1);

  install("/bin/false");
  kill(broker.keeper().pid(), SIGHUP);
  EXPECT_TRUE(eventually([&] { return broker.log().find("this broker goes on") != std::string::npos; }));

  fs::copy_file(program("tensorbusd"), folder / "next");
  install(folder / "next");
  broker.upgrade();
  EXPECT_EQ(fs::read_symlink("/proc/" + std::to_string(broker.pid()) + "/exe"), folder / "next");
  EXPECT_EQ(jobs.recv(no_wait).integer(), 1);

  install("/bin/false");
  kill(broker.pid(), SIGKILL);
  EXPECT_EQ(broker.keeper().wait(), 1);
  EXPECT_THAT(broker.log(), HasSubstr("does not start again"));
  EXPECT_FAILS(bus.stats(), broker_lost, "stopped");
}

}  // namespace
}  // namespace tensorbus::testing
