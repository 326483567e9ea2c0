#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

class Quota : public BusTest {
 protected:
  Quota() : BusTest({.arguments = {"--quota=256MiB"}}) {}
};

// Allocates so many MiB, and drops them when it is told to.
void hold_memory(Link& parent) {
  Bus bus = connect();
  std::optional<Tensor> tensor = bus.empty({parent.hear_number() * mib}, DType::uint8);
  parent.say();
  parent.hear();
  tensor.reset();
  parent.say_and_hang();
}

Child start_holder(std::int64_t mebibytes) {
  Child holder = Child::spawn(hold_memory);
  holder.say(mebibytes);
  holder.hear();
  return holder;
}

TEST_F(Quota, ARefusalGivesTheSizeAskedForWhenIdleMemoryHasPartOfIt) {
  const Child holder = start_holder(232);
  std::ignore = bus.empty({22 * mib}, DType::uint8);
  EXPECT_FAILS(bus.empty({26 * mib}, DType::uint8), out_of_memory, "26 MiB");
}

TEST_F(Quota, FullIsAnErrorThatNamesTheHoldersAndPasses) {
  EXPECT_FAILS(bus.empty({300 * mib}, DType::uint8), out_of_memory,
               "300 MiB: 0 B of the broker's 256 MiB are in use");
  EXPECT_FAILS(bus.empty({mib << 40}, DType::uint8), out_of_memory, "1 EiB");
  EXPECT_EQ(bus.stats().segments, 0);

  EXPECT_EQ(Child::spawn([](Link& /*parent*/) {
              connect().put("model", connect().empty({150 * mib}, DType::uint8));
            }).wait(),
            0);
  const Child holder = start_holder(100);
  const std::string holders =
      "(name \"model\": 150 MiB; pid " + std::to_string(holder.pid()) + " \"process_tests\": 100 MiB)";
  EXPECT_FAILS(bus.empty({8 * mib}, DType::uint8), out_of_memory,
               "250 MiB of the broker's 256 MiB are in use " + holders);
  EXPECT_EQ(bus.stats().largest_holders.at(1).bytes, 100 * mib);

  bus.delete_name("model");
  EXPECT_TRUE(counts_from(counting(bus, 156 * mib)));
}

TEST_F(Quota, ARefusalFindsTheLargestOfManyNamesAndSaysWhatItHasNotCounted) {
  Channel jobs = bus.channel("jobs", 1000);
  for (int index = 0; index < 1000; ++index) {
    bus.put(std::to_string(index), bus.empty({index == 500 ? 100 * mib : 64}, DType::uint8));
    jobs.send(bus.empty({4096}, DType::uint8));
  }
  EXPECT_FAILS(bus.empty({200 * mib}, DType::uint8), out_of_memory, R"((name "500": 100 MiB; )");
  EXPECT_FAILS(bus.empty({200 * mib}, DType::uint8), out_of_memory, R"(channel "jobs": at least 1 MiB)");
}

TEST_F(Quota, IdleMemoryIsGivenUpWhenAnotherClientNeedsIt) {
  const Child holder = start_holder(200);
  holder.say();
  holder.hear();
  const Tensor everything = bus.empty({256 * mib}, DType::uint8);
  EXPECT_EQ(segment_memory_bytes(broker.pid()), 256 * mib);
}

TEST_F(Quota, AClientsOwnIdleMemoryDoesNotStandInItsWay) {
  std::optional<Tensor> first = bus.empty({100 * mib}, DType::uint8);
  const Tensor second = counting(bus, 50 * mib);
  first.reset();
  EXPECT_NO_THROW(bus.empty({200 * mib}, DType::uint8));
  EXPECT_TRUE(counts_from(second));
}

TEST_F(Quota, AStoppedOwnerDelaysARefusalAndCannotPreventIt) {
  const Child holder = start_holder(200);
  holder.stop();
  EXPECT_FAILS(bus.empty({100 * mib}, DType::uint8), out_of_memory, "200 MiB");
  EXPECT_TRUE(counts_from(counting(bus, 50 * mib)));
}

TEST_F(Quota, ACopyThatDoesNotFitSendsNothing) {
  const Child holder = start_holder(250);
  const Dims numbers(mib);
  const Value value = List{counting(bus, 64), wrap(numbers.data(), {mib}, DType::int64)};
  Channel jobs = bus.channel("jobs");
  bus.put("model", 1);
  EXPECT_FAILS(jobs.send(value), out_of_memory, "");
  EXPECT_FAILS(bus.put("model", value, {.readonly = true}), out_of_memory, "");
  EXPECT_FALSE(jobs.try_recv());
  EXPECT_EQ(bus.get("model").integer(), 1);
  EXPECT_EQ(bus.stats().storages, 0);
}

TEST(DefaultQuota, IsHalfOfTheMemory) {
  const auto memory = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  EXPECT_EQ(Broker({.arguments = {}}).connect().stats().quota_bytes, memory / 2);
}

}  // namespace
}  // namespace tensorbus::testing
