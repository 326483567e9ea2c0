#include <dlpack/dlpack.h>

#include <numeric>

#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

using CudaOwned = CudaTest;

TEST_F(CudaOwned, ItOutlivesACreatorThatIsKilledBeforeOrAfterItIsOpened) {
  for (const bool opened_first : {false, true}) {
    Child creator = Child::spawn([](Link& parent) {
      Bus own = connect();
      own.put("weights", make(own, Sort::owned, 3 * mib, 7));
      parent.say_and_hang();
    });
    creator.hear();
    const Value early = opened_first ? bus.get("weights") : Value();
    creator.kill();
    const Tensor weights = bus.get("weights").tensor();
    EXPECT_TRUE(weights.storage().is_valid() && is_all(weights, 7));
  }
  EXPECT_THAT(read_file("/proc/" + std::to_string(broker.pid()) + "/maps"), Not(HasSubstr("libcuda")));
}

TEST_F(CudaOwned, AKilledClientsGibibyteReturnsThoughAnotherHadItMapped) {
  const std::int64_t before = free_gpu_bytes();
  Child client = Child::spawn([](Link& parent) {
    Bus own = connect();
    const Tensor kept = own.empty({1024 * mib}, DType::uint8, gpu0);
    own.channel("jobs").send(kept);
    parent.say_and_hang();
  });
  client.hear();
  bus.channel("jobs").recv();
  EXPECT_EQ(gpu_stats().live_bytes, 1024 * mib);
  EXPECT_EQ(bus.stats().live_bytes + bus.stats().reserved_bytes, 0);
  EXPECT_LE(free_gpu_bytes(), before - 1024 * mib);
  client.kill();
  EXPECT_TRUE(gpu_memory_returns_to(before));
  EXPECT_EQ(gpu_stats().reserved_bytes, 0);
}

TEST_F(CudaOwned, MemoryIsReusedIsZeroedOnRequestAndGoesBackWhenIdle) {
  const std::int64_t before = free_gpu_bytes();
  for (int round = 0; round < 50; ++round) {
    const Tensor zeros = bus.zeros({4 * mib}, DType::uint8, gpu0);
    ASSERT_TRUE(is_all(zeros, 0));
    bus.ticket(filled(zeros, 0xEE), {.ttl = no_wait});
  }
  EXPECT_LE(gpu_stats().reserved_bytes, 40 * mib);
  EXPECT_TRUE(eventually([&] { return gpu_stats().reserved_bytes == 0; }));
  EXPECT_TRUE(gpu_memory_returns_to(before));
}

TEST_F(CudaOwned, APrivateTensorOfAnyAllocatorIsCopiedOnceAfterItsQueuedWrites) {
  Routes routes(bus);
  CUstream stream = side_stream();
  for (const Allocator allocator : {Allocator::plain, Allocator::stream_ordered, Allocator::virtual_memory}) {
    const auto memory = gpu_memory(2 * mib, allocator);
    const Tensor mine = wrap(memory.get(), {2 * mib}, DType::uint8, gpu0);
    EXPECT_EQ(mine.storage().id(), std::nullopt);
    EXPECT_FAILS(bus.share(mine, Copy::never), invalid_argument, "not on this bus");
    for (const Route route : all_routes) {
      filled(mine, 1);
      queue_delay(stream);
      queue_fill(mine.slice(0, 1500, 2000), 2, stream);
      const std::string word =
          routes.send(route, List{mine.slice(0, 1000, 2000), mine.slice(0, 1500, 3000)}, stream);
      filled(mine, 3);
      const List views = routes.receive(route, word).list();
      const Storage storage = views[0].tensor().storage();
      EXPECT_EQ(views[1].tensor().storage(), storage);
      EXPECT_EQ(storage.size_bytes(), 2000);
      EXPECT_FALSE(storage.borrowed());
      EXPECT_EQ(bytes_on_gpu(views[1].tensor()), std::string(500, 2) + std::string(1000, 1));
    }
  }
}

TEST_F(CudaOwned, ATinyStorageDoesNotKeepALargeAllocationThatHasFallenEmpty) {
  for (const std::int64_t large : {100 * mib, 1100 * mib}) {
    bus.put("large", bus.empty({large}, DType::uint8, gpu0));
    bus.delete_name("large");
    ASSERT_TRUE(eventually([&] { return gpu_stats().live_bytes == 0; }));
    const Tensor tiny = bus.empty({8}, DType::uint8, gpu0);
    EXPECT_TRUE(eventually([&] { return gpu_stats().reserved_bytes == 2 * mib; }));
  }
}

TEST_F(CudaOwned, ASnapshotIsApartFromItsOriginal) {
  for (const Sort sort : {Sort::owned, Sort::borrowed}) {
    const Tensor original = make(bus, sort, 4096, 1);
    const Tensor snapshot = bus.share(original, Copy::always).tensor();
    filled(original, 2);
    EXPECT_TRUE(is_all(snapshot, 1) && !snapshot.storage().borrowed());
  }
}

TEST_F(CudaOwned, AWriteToAReadonlyNameFaultsAndChangesNothing) {
  bus.put("model", Dict{{"weights", make(bus, Sort::borrowed, 4096, 1)}, {"host", counting(bus, 64)}},
          {.readonly = true});
  const Value model = bus.get("model");
  const Tensor weights = model.at("weights").tensor();
  EXPECT_FAILS(weights.data(), permission_denied, "readonly");
  bus.put("again", model, {.readonly = true, .copy = Copy::never});
  Child careless = Child::spawn(
      [](Link& /*parent*/) { EXPECT_ANY_THROW(filled(connect().get("again").at("weights").tensor(), 2)); });
  EXPECT_EQ(careless.wait(), 0);
  EXPECT_TRUE(is_all(weights, 1) && counts_from(model.at("host").tensor()));
  // Last, because it ends this process's use of the GPU.
  EXPECT_ANY_THROW(filled(weights, 2));
}

TEST_F(CudaOwned, ViewsAreUploadedDownloadedRearrangedAndExported) {
  Dims numbers(12);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Tensor matrix = bus.copy_from(numbers.data(), {3, 4}, DType::int64, gpu0);
  EXPECT_EQ(elements(matrix.select(0, 1)), Dims({4, 5, 6, 7}));
  const Tensor backwards = matrix.transpose(0, 1).slice(0, 2, 0, -1);
  EXPECT_EQ(elements(backwards), Dims({2, 6, 10, 1, 5, 9}));
  const Tensor dense = backwards.contiguous();
  EXPECT_TRUE(dense.is_contiguous() && dense.storage().device() == gpu0);
  EXPECT_EQ(elements(dense), elements(backwards));

  DLManagedTensor* exported = dense.to_dlpack();
  EXPECT_EQ(exported->dl_tensor.device.device_type, kDLCUDA);
  EXPECT_EQ(exported->dl_tensor.data, dense.data());
  exported->deleter(exported);

  bus.put("nothing", bus.zeros({0, 3}, DType::int64, gpu0));
  EXPECT_EQ(bus.get("nothing").tensor().storage().device(), gpu0);
  EXPECT_FAILS(bus.empty({1}, DType::uint8, Device::cuda(99)), unavailable,
               "cuda:99: this process sees only cuda:0 (GPU-");
  EXPECT_FAILS(bus.empty({std::int64_t{1} << 62}, DType::uint8, gpu0), out_of_memory, "in all");
}

TEST_F(CudaOwned, ThreadsAllocateSendAndDropAtOnce) {
  std::vector<std::jthread> threads;
  for (int number = 1; number <= 4; ++number) {
    threads.emplace_back([&, number] {
      Channel own = bus.channel(std::to_string(number));
      for (int round = 0; round < 100; ++round) {
        own.send(make(bus, round % 2 == 0 ? Sort::owned : Sort::borrowed, 1000 * number + round, number));
        ASSERT_TRUE(is_all(own.recv().tensor(), number));
      }
    });
  }
  threads.clear();
  EXPECT_TRUE(storages_become(0));
}

void keep_idle_memory(Link& parent) {
  Bus own = connect();
  own.empty({parent.hear_number()}, DType::uint8, gpu0);
  parent.say_and_hang();
}

TEST_F(CudaOwned, AFullGpuTakesBackIdleMemoryAndIsThenAnError) {
  const Child idler = Child::spawn(keep_idle_memory);
  idler.say(512 * mib);
  idler.hear();
  const auto hog = gpu_memory(free_gpu_bytes() - 128 * mib);
  const Tensor fits = bus.empty({512 * mib}, DType::uint8, gpu0);
  EXPECT_FAILS(bus.empty({512 * mib}, DType::uint8, gpu0), out_of_memory,
               "cannot allocate 512 MiB on cuda:0");
  EXPECT_EQ(gpu_stats().reserved_bytes, 512 * mib);
}

class CudaQuota : public CudaTest {
 protected:
  CudaQuota() : CudaTest({.arguments = {"--quota=2MiB", "--device-quota=64MiB"}}) {}
};

TEST_F(CudaQuota, ItIsForEachGpuNamesTheHoldersAndLeavesOutWhatIsBorrowed) {
  bus.put("model", bus.empty({48 * mib}, DType::uint8, gpu0));
  bus.put("loan", make(bus, Sort::borrowed, 100 * mib, 1));
  EXPECT_FAILS(bus.empty({32 * mib}, DType::uint8, gpu0), out_of_memory,
               "cannot reserve 32 MiB on " + uuid_of(0) + ": 48 MiB of the broker's 64 MiB are in use (");
  EXPECT_FAILS(bus.empty({32 * mib}, DType::uint8, gpu0), out_of_memory, "name \"model\": 48 MiB");
  EXPECT_EQ(gpu_stats().borrowed_bytes, 100 * mib);
  const Tensor rest = bus.empty({16 * mib}, DType::uint8, gpu0);
  EXPECT_EQ(gpu_stats().reserved_bytes, 64 * mib);
  if (gpu_count() > 1) {
    EXPECT_EQ(bus.empty({64 * mib}, DType::uint8, gpu1).storage().device(), gpu1);
  }
}

TEST_F(CudaQuota, IdleMemoryGoesToWhoeverNeedsTheQuota) {
  const Child idler = Child::spawn(keep_idle_memory);
  idler.say(60 * mib);
  idler.hear();
  for (const std::int64_t size : {50, 62, 64}) EXPECT_TRUE(is_all(make(bus, Sort::owned, size * mib, 1), 1));
}

}  // namespace
}  // namespace tensorbus::testing
