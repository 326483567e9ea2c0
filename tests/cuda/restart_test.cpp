#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

using CudaRestart = CudaTest;

TEST_F(CudaRestart, NamesAndHeldTensorsOfBothSortsOutlastACrashAndAnUpgrade) {
  Child maker = Child::spawn([](Link& parent) {
    Bus own = connect();
    own.put("owned", make(own, Sort::owned, mib, 1));
    own.put("sealed", make(own, Sort::owned, mib, 2), {.readonly = true});
    own.put("borrowed", make(own, Sort::borrowed, 2 * mib, 3));
    parent.say_and_hang();
  });
  maker.hear();
  {
    const List held{make(bus, Sort::owned, mib, 4), make(bus, Sort::borrowed, 2 * mib, 5),
                    bus.get("borrowed")};
    for (int round = 0; round < 2; ++round) {
      broker.crash();
      broker.upgrade();
      bus.channel("jobs").send(held, {.copy = Copy::never});
      EXPECT_EQ(Child::spawn([](Link& /*parent*/) {
                  Bus own = connect();
                  const List sent = own.channel("jobs").recv().list();
                  EXPECT_TRUE(is_all(own.get("owned").tensor(), 1) && is_all(own.get("sealed").tensor(), 2));
                  EXPECT_TRUE(is_all(sent[0].tensor(), 4) && is_all(sent[1].tensor(), 5) &&
                              is_all(sent[2].tensor(), 3));
                }).wait(),
                0);
    }
    EXPECT_TRUE(held[2].tensor().storage().is_valid());
    maker.kill();
    EXPECT_TRUE(eventually([&] { return !held[2].tensor().storage().is_valid(); }));
  }
  for (const char* name : {"owned", "sealed", "borrowed"}) bus.delete_name(name);
  EXPECT_TRUE(eventually([&] { return bus.stats().segments == 0; }));
}

TEST_F(CudaRestart, ALoanEndsOnlyOnceABorrowerThatSleptThroughCrashesHasLetGo) {
  const Child borrower = Child::spawn([](Link& parent) {
    std::optional<Tensor> borrowed = connect().channel("jobs").recv().tensor();
    parent.say();
    parent.hear();
    EXPECT_TRUE(is_all(*borrowed, 6));
    borrowed.reset();
    parent.say_and_hang();
  });
  auto block = gpu_memory(2 * mib);
  const std::weak_ptr<void> owner = block;
  bus.channel("jobs").send(filled(bus.borrow(block.get(), {2 * mib}, DType::uint8, block), 6));
  block.reset();
  borrower.hear();
  borrower.stop();
  for (int round = 0; round < 2; ++round) {
    broker.crash();
    EXPECT_TRUE(eventually([&] { return bus.activity().clients.size() == 2; }));
    EXPECT_EQ(bus.stats().storages, 1);
  }
  EXPECT_FALSE(owner.expired());
  borrower.resume();
  borrower.say();
  borrower.hear();
  EXPECT_TRUE(eventually([&] { return owner.expired() && bus.stats().segments == 0; }));
}

}  // namespace
}  // namespace tensorbus::testing
