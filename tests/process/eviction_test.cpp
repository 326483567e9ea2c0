#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

class Eviction : public BusTest {
 protected:
  Eviction() : BusTest({.arguments = {"--quota=16MiB"}}) {}

  void put(const std::string& name, std::int64_t mebibytes, bool evictable = true) {
    const Dims numbers(static_cast<std::size_t>(mebibytes * mib / 8));
    bus.put(name, wrap(numbers.data(), {std::ssize(numbers)}, DType::int64),
            {.readonly = true, .tag = "v1", .evictable = evictable, .cache = "/cache"});
    bus.stats();
  }

  std::vector<std::string> names() {
    std::vector<std::string> all;
    for (const NameInfo& info : bus.names()) all.push_back(info.name);
    return all;
  }
};

TEST_F(Eviction, TakesTheLeastRecentlyUsedAndNoMoreThanItMust) {
  for (const char* name : {"a", "b", "c", "d"}) put(name, 4);
  bus.get("a");
  put("e", 6);
  EXPECT_THAT(names(), ElementsAre("a", "d", "e"));
  EXPECT_THAT(broker.log(),
              AllOf(HasSubstr("evicted the name \"b\" of 4 MiB"), HasSubstr("evicted the name \"c\"")));
}

TEST_F(Eviction, SparesWhatIsHeldQueuedOrNotEvictable) {
  put("put", 4, false);
  for (const char* name : {"held", "queued", "unused"}) put(name, 4);
  const Value held = bus.get("held");
  bus.channel("jobs").send(bus.get("queued"));
  bus.get("unused");
  put("new", 4, false);
  EXPECT_THAT(names(), ElementsAre("held", "new", "put", "queued"));
  EXPECT_FAILS(put("more", 4), out_of_memory, "cannot reserve 4 MiB");
}

TEST_F(Eviction, TakesNothingUnlessTheRequestThenFits) {
  put("put", 8, false);
  put("a", 4);
  put("b", 4);
  EXPECT_FAILS(bus.empty({10 * mib}, DType::uint8), out_of_memory, "cannot reserve");
  EXPECT_THAT(names(), ElementsAre("a", "b", "put"));
  bus.empty({8 * mib}, DType::uint8);
  EXPECT_THAT(names(), ElementsAre("put"));
}

TEST_F(Eviction, CountsASegmentOnlyIfAllOfItsNamesGo) {
  {
    const Dims numbers(mib / 2);
    const auto part = [&] { return wrap(numbers.data(), {mib / 2}, DType::int64); };
    const Value sealed = bus.seal(List{part(), part(), part()});
    bus.put("a", List{sealed.at(0), sealed.at(1)}, {.readonly = true, .evictable = true});
    bus.put("b", sealed.at(1), {.readonly = true, .evictable = true});
    bus.put("put", sealed.at(2), {.readonly = true});
  }
  EXPECT_FAILS(put("new", 8), out_of_memory, "cannot reserve");
  EXPECT_THAT(names(), ElementsAre("a", "b", "put"));
  bus.delete_name("put");
  put("new", 8);
  EXPECT_THAT(names(), ElementsAre("new"));
}

TEST_F(Eviction, ANameIsUsedUntilItsHolderEndsAndNotByBeingLookedAt) {
  put("a", 8);
  Child holder = Child::spawn([](Link& parent) {
    const Value held = connect().get("a");
    parent.say_and_hang();
  });
  holder.hear();
  put("b", 8);
  EXPECT_TRUE(bus.names().at(0).in_use);
  holder.kill();
  EXPECT_TRUE(eventually([&] { return !bus.names().at(0).in_use; }));
  bus.describe("b");
  put("c", 8);
  EXPECT_THAT(names(), ElementsAre("a", "c"));
}

TEST_F(Eviction, TheOrderAndWhatWasEvictedOutlastACrashAndAnUpgrade) {
  for (const char* name : {"a", "b", "c", "d"}) put(name, 4);
  bus.get("b");
  put("e", 4);
  broker.crash();
  put("f", 4);
  broker.upgrade();
  put("g", 4);
  EXPECT_THAT(names(), ElementsAre("b", "e", "f", "g"));
  const NameInfo evicted = bus.describe("a").value();
  EXPECT_EQ(std::tuple(evicted.version, evicted.tag, evicted.cache), std::tuple(0U, "v1", "/cache"));
  EXPECT_FAILS(bus.get("a"), not_found, "no value named");
  bus.delete_name("a");
  EXPECT_FALSE(bus.describe("a"));
}

TEST_F(Eviction, OnlyAReadonlyNameCanBeEvictable) {
  EXPECT_FAILS(bus.put("a", counting(bus, 64), {.evictable = true}), invalid_argument,
               "only a readonly name");
}

}  // namespace
}  // namespace tensorbus::testing
