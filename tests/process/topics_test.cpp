#include <algorithm>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Topics = BusTest;

TEST_F(Topics, ASubscriberGetsWhatComesAfterItAndDropsTheOldest) {
  bus.publish("camera", -1);
  Subscription small = bus.subscribe("camera", {.capacity = 2, .overflow = Overflow::drop_oldest});
  Subscription large = bus.subscribe("camera", {.capacity = 1000, .overflow = Overflow::drop_oldest});
  for (int frame = 0; frame < 1000; ++frame) bus.publish("camera", frame, {.timeout = no_wait});
  bus.stats();
  EXPECT_EQ(small.recv().integer(), 998);
  EXPECT_EQ(small.dropped(), 998);
  EXPECT_EQ(large.recv().integer(), 0);
  EXPECT_EQ(large.dropped(), 0);
}

TEST_F(Topics, ABlockingSubscriberHoldsThePublisherAtItsCapacityUntilItGoes) {
  Child publisher = Child::spawn([](Link& parent) {
    Bus own = connect();
    own.publish("camera", -1);
    parent.say();
    parent.hear();
    own.publish("camera", 0, {.timeout = no_wait});
    own.publish("camera", 1, {.timeout = no_wait});
    EXPECT_FAILS(own.publish("camera", 2, {.timeout = no_wait}), timeout, "topic \"camera\" is full");
    parent.say();
    for (int frame = 2; frame < 10; ++frame) own.publish("camera", frame);
  });
  publisher.hear();
  Subscription camera = bus.subscribe("camera", {.capacity = 2, .overflow = Overflow::block});
  publisher.say();
  publisher.hear();
  for (int frame = 0; frame < 4; ++frame) EXPECT_EQ(camera.recv(patience).integer(), frame);
  camera.close();
  EXPECT_EQ(publisher.wait(), 0);
}

TEST_F(Topics, AProcessMayPublishOnAnyNumberOfThem) {
  Subscription first = bus.subscribe("0", {.overflow = Overflow::drop_oldest});
  for (int topic = 0; topic < 2100; ++topic) bus.publish(std::to_string(topic % 1050), topic);
  EXPECT_EQ(first.recv(no_wait).integer(), 0);
  EXPECT_EQ(first.recv(no_wait).integer(), 1050);
}

TEST_F(Topics, ALateReaderGetsItsShareAndADeadOnesIsReclaimed) {
  std::vector<Child> readers;
  while (readers.size() < 8) {
    readers.push_back(Child::spawn([](Link& parent) {
      Subscription images = connect().subscribe("images", {.overflow = Overflow::drop_oldest});
      parent.say();
      parent.hear();
      EXPECT_TRUE(counts_from(images.recv(patience).tensor()));
    }));
    readers.back().hear();
  }
  bus.publish("images", counting(bus, mib));
  readers.back().kill();
  readers.pop_back();
  for (Child& reader : readers) {
    scribble(bus, mib);
    EXPECT_EQ(bus.stats().storages, 1);
    reader.say();
    EXPECT_EQ(reader.wait(), 0);
  }
  EXPECT_EQ(bus.stats().storages, 0);
}

TEST_F(Topics, AStalledReaderCostsBoundedMemoryAndNoFrameOfAFastOne) {
  constexpr int frames = 90;
  const auto read_frames = [](Link& parent) {
    Subscription camera = connect().subscribe("camera", {.overflow = Overflow::drop_oldest});
    parent.say();
    for (std::int64_t index = 0; index < frames - 1;) {
      const Value frame = camera.recv(patience);
      index = frame.at("index").integer();
      EXPECT_TRUE(counts_from(frame.at("image").tensor(), index));
      parent.say(frame.at("image").tensor().storage().id().value());
    }
    parent.say(static_cast<std::int64_t>(camera.dropped()));
  };
  const Child fast = Child::spawn(read_frames);
  const Child stalled = Child::spawn(read_frames);
  fast.hear();
  stalled.hear();
  await_waiting(bus, stalled.pid());
  stalled.stop();
  for (int index = 0; index < frames; ++index) {
    const Tensor image = counting(bus, (1 + index % 5) * mib, index);
    bus.publish("camera", Dict{{"image", image}, {"index", index}}, {.timeout = no_wait});
    ASSERT_EQ(fast.hear(), image.storage().id());
    ASSERT_LE(bus.stats().reserved_bytes, 48 * mib);
  }
  EXPECT_EQ(fast.hear_number(), 0);
  stalled.resume();
  for (int kept = 0; kept < 1 + 4; ++kept) stalled.hear();
  EXPECT_EQ(stalled.hear_number(), frames - 1 - 4);
}

}  // namespace
}  // namespace tensorbus::testing
