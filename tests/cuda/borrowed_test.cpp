#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

using CudaBorrowed = CudaTest;

TEST_F(CudaBorrowed, EachOwnerIsKeptUntilItsOwnLastHoldGoesThoughTheLenderDropsItsBus) {
  const Child lender = Child::spawn([](Link& parent) {
    std::array<std::weak_ptr<void>, 2> owners;
    {
      Bus own = connect();
      const auto block = gpu_memory(2 * mib);
      List halves;
      for (std::weak_ptr<void>& watched : owners) {
        const auto owner = std::make_shared<std::shared_ptr<std::byte>>(block);
        watched = owner;
        halves.emplace_back(
            filled(own.borrow(block.get() + halves.size() * mib, {mib}, DType::uint8, owner), 1));
      }
      own.channel("jobs").send(halves);
    }
    parent.hear();
    EXPECT_TRUE(eventually([&] { return owners[0].expired(); }));
    EXPECT_FALSE(owners[1].expired());
    parent.say();
    EXPECT_TRUE(eventually([&] { return owners[1].expired(); }));
    parent.say_and_hang();
  });
  std::optional<Tensor> second = bus.channel("jobs").recv().list()[1].tensor();
  lender.say();
  lender.hear();
  EXPECT_TRUE(second->storage().is_valid() && is_all(*second, 1));
  second.reset();
  lender.hear();
  // With nothing lent and no Bus, its connection has no reason to stay.
  EXPECT_TRUE(eventually([&] { return bus.stats().clients == 1 && bus.stats().segments == 0; }));
}

TEST_F(CudaBorrowed, TheSameBytesAreOneStorageAndAnUnsentLoanEndsToo) {
  auto block = gpu_memory(2 * mib);
  const std::weak_ptr<void> watched = block;
  {
    const Tensor first = bus.borrow(block.get(), {256}, DType::float32, block);
    EXPECT_EQ(first.data(), block.get());
    EXPECT_EQ(bus.borrow(block.get(), {1024}, DType::uint8, block).storage(), first.storage());
    EXPECT_NE(bus.borrow(block.get(), {1023}, DType::uint8, block).storage(), first.storage());
    EXPECT_EQ(bus.stats().segments, 1);
  }
  block.reset();
  EXPECT_TRUE(eventually([&] { return watched.expired() && bus.stats().segments == 0; }));
}

TEST_F(CudaBorrowed, ANewBlockAtAnOldAddressIsNotTakenForTheOldOne) {
  Child reader = Child::spawn([](Link& parent) {
    Channel jobs = connect().channel("jobs");
    for (int round = 0; round < 20; ++round, parent.say()) EXPECT_TRUE(is_all(jobs.recv().tensor(), round));
  });
  for (int round = 0; round < 20; ++round) {
    bus.channel("jobs").send(make(bus, Sort::borrowed, 2 * mib, round));
    reader.hear();
    ASSERT_TRUE(storages_become(0));
  }
  EXPECT_EQ(reader.wait(), 0);
}

TEST_F(CudaBorrowed, TheLastReleaseOfAProcessThatThenDisconnectsIsNotLost) {
  const Child borrower = Child::spawn([](Link& parent) {
    {
      Bus own = connect();
      const Tensor borrowed = own.channel("jobs").recv().tensor();
      EXPECT_TRUE(eventually([&] { return own.holders({borrowed.storage()})[0].empty(); }));
    }
    parent.say_and_hang();
  });
  bus.channel("jobs").send(make(bus, Sort::borrowed, 4096, 1));
  borrower.hear();
  // The borrower's connection ends with its tensor, and the storage must not be kept by a grace hold then.
  ASSERT_TRUE(eventually([&] { return bus.stats().clients == 1; }));
  EXPECT_EQ(bus.stats().storages, 0);
}

TEST_F(CudaBorrowed, OnceItsLenderHasGoneANewOpenFailsAndHoldersCanTell) {
  for (const bool opened_first : {false, true}) {
    Routes routes(bus);
    Child lender = Child::spawn([](Link& parent) {
      Bus own = connect();
      const Tensor weights = make(own, Sort::borrowed, 2 * mib, 1);
      Routes out(own, false);
      for (const Route route : all_routes) parent.say(out.send(route, weights));
      parent.say_and_hang();
    });
    std::map<Route, std::string> words;
    for (const Route route : all_routes) words[route] = lender.hear();
    lender.hear();
    const Value held = opened_first ? bus.get("route") : bus.inspect("route").value;
    EXPECT_TRUE(held.tensor().storage().is_valid());
    lender.kill();

    EXPECT_FALSE(held.tensor().storage().is_valid());
    EXPECT_FAILS(held.tensor().data(), owner_gone, uuid_of(0));
    EXPECT_FAILS(bus.put("onward", held), owner_gone, "has gone");
    for (const Route route : all_routes)
      EXPECT_FAILS(routes.receive(route, words[route]), owner_gone, "has gone");
    for (const char* name : {"route", "made"}) bus.delete_name(name);
  }
  EXPECT_TRUE(storages_become(0));
}

TEST_F(CudaBorrowed, ALostValueIsReportedInItsPlaceAndBlocksNoOther) {
  Channel jobs = bus.channel("jobs");
  Child lender = Child::spawn([](Link& parent) {
    Bus own = connect();
    Channel out = own.channel("jobs");
    for (const Sort sort : {Sort::owned, Sort::borrowed, Sort::owned}) out.send(make(own, sort, 4096, 1));
    parent.say_and_hang();
  });
  lender.hear();
  lender.kill();
  EXPECT_EQ(jobs.recv_many(10).size(), 1);
  EXPECT_FAILS(jobs.recv_many(10), owner_gone, "has gone");
  EXPECT_TRUE(is_all(jobs.recv(no_wait).tensor(), 1));
  EXPECT_FALSE(jobs.try_recv());
  EXPECT_TRUE(storages_become(0));
}

TEST_F(CudaBorrowed, WhatCannotBeExportedIsRefusedWithTheReason) {
  for (const Allocator allocator : {Allocator::stream_ordered, Allocator::virtual_memory}) {
    const auto memory = gpu_memory(2 * mib, allocator);
    EXPECT_FAILS(bus.borrow(memory.get(), {64}, DType::uint8, memory), unavailable, "not from cudaMalloc");
    EXPECT_EQ(memory.use_count(), 1);
  }
  std::array<std::byte, 64> on_host{};
  EXPECT_FAILS(bus.borrow(on_host.data(), {64}, DType::uint8, nullptr), unavailable, "not a GPU's");
  const auto block = gpu_memory(2 * mib);
  EXPECT_FAILS(bus.borrow(block.get() + 1, {2 * mib}, DType::uint8, block), invalid_argument,
               "the allocation ends");
  EXPECT_FAILS(bus.borrow(block.get() + 1, {1}, DType::float32, block), invalid_argument, "misaligned");
  EXPECT_FAILS(bus.borrow(block.get(), {0}, DType::float32, block), invalid_argument, "no elements");
  EXPECT_EQ(bus.stats().segments, 0);
}

}  // namespace
}  // namespace tensorbus::testing
