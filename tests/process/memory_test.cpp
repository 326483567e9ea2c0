// Real memory and quota follow live bytes.

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

const std::int64_t page = sysconf(_SC_PAGESIZE);

class LiveBytes : public BusTest {
 protected:
  ::testing::AssertionResult memory_falls_to(std::int64_t bytes) {
    const auto used = [&] {
      return std::max(bus.stats().reserved_bytes, segment_memory_bytes(broker.keeper().pid()));
    };
    if (eventually([&] { return std::cmp_less_equal(used(), bytes); })) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << used() << " bytes stay";
  }
};

constexpr std::int64_t batch_count = 32;

// Each label lies between batches, and so in a piece of its own.
void send_batches_and_labels(Link& parent) {
  Bus bus = connect();
  std::vector<Tensor> batches;
  for (std::int64_t index = 0; index < batch_count; ++index) {
    batches.push_back(counting(bus, 2 * mib - 8 * page));
    bus.channel("labels").send(counting(bus, 8 * page, index));
  }
  batches.clear();
  parent.say();
  parent.hear();
}

TEST_F(LiveBytes, SmallSurvivorsKeepOnlyTheirPagesWhetherTheirProducerLivesOrNot) {
  for (const bool exits_first : {true, false}) {
    Channel labels = bus.channel("labels");
    Child producer = Child::spawn(send_batches_and_labels);
    producer.hear();
    if (exits_first) producer.kill();
    broker.crash();
    broker.crash();
    EXPECT_TRUE(memory_falls_to(2 * batch_count * 8 * page + (exits_first ? 0 : 2 * mib)));
    for (std::int64_t index = 0; index < batch_count; ++index)
      EXPECT_TRUE(counts_from(labels.recv(no_wait).tensor(), index));
    EXPECT_TRUE(memory_falls_to(0));
  }
}

TEST_F(LiveBytes, ManyExitedProducersKeepAPageEach) {
  constexpr std::int64_t producers = 40;
  Channel results = bus.channel("results");
  for (std::int64_t index = 0; index < producers; ++index)
    ASSERT_EQ(Child::fork([&](Link& /*parent*/) { results.send(counting(bus, 8, index)); }).wait(), 0);
  EXPECT_TRUE(memory_falls_to(producers * page));
  for (std::int64_t index = 0; index < producers; ++index)
    EXPECT_TRUE(counts_from(results.recv(no_wait).tensor(), index));
}

TEST_F(LiveBytes, AReaderUnmapsWhatItNoLongerHoldsAndCanReadItAgain) {
  constexpr std::int64_t names = 50;
  ASSERT_EQ(Child::spawn([](Link& /*parent*/) {
              Bus own = connect();
              for (std::int64_t name = 0; name < names; ++name)
                own.put(std::to_string(name), counting(own, 64, name), {.readonly = true});
            }).wait(),
            0);
  const Tensor held = bus.get("0").tensor();
  const std::size_t for_one_name = mapped_segments(getpid());
  for (int round = 0; round < 2; ++round) {
    for (std::int64_t name = 0; name < names; ++name)
      EXPECT_TRUE(counts_from(bus.get(std::to_string(name)).tensor(), name));
    EXPECT_TRUE(eventually([&] { return mapped_segments(getpid()) == for_one_name; }));
  }
  EXPECT_TRUE(counts_from(held));
}

}  // namespace
}  // namespace tensorbus::testing
