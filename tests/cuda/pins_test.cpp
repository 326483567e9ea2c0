#include <cstring>
#include <set>

#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

bool is_pinned(const void* address) {
  unsigned type = 0;
  on_gpu(0, [&] {
    cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, reinterpret_cast<CUdeviceptr>(address));
  });
  return type == CU_MEMORYTYPE_HOST;
}

// A trainer, and a worker that sees no GPU and sends a batch of each size that it hears.
class CudaPins : public CudaTest {
 protected:
  static void work(Link& parent) {
    set_environment("CUDA_VISIBLE_DEVICES", "");
    Bus own = connect();
    for (int number = 1;; ++number) {
      const std::int64_t bytes = parent.hear_number();
      own.stats();
      const Tensor batch = own.empty({bytes}, DType::uint8);
      std::memset(batch.data(), number, batch.size_bytes());
      own.channel("batches").send(batch);
    }
  }

  Tensor next_batch(std::int64_t bytes) {
    EXPECT_TRUE(storages_become(0));
    worker.say(bytes);
    ++number;
    return bus.channel("batches").recv().tensor();
  }

  [[nodiscard]] Tensor room_for(const Tensor& batch) const {
    return wrap(memory.get(), batch.shape(), DType::uint8, gpu0);
  }

  bool uploads_whole(const Tensor& batch) {
    queue_copy(room_for(batch), batch, stream);
    finish(stream);
    return is_all(room_for(batch), number);
  }

  Child worker = Child::spawn(work);
  std::shared_ptr<std::byte> memory = gpu_memory(8 * mib);
  CUstream stream = side_stream();
  int number = 0;
};

TEST_F(CudaPins, APoolOfBatchesIsPinnedOnce) {
  const auto before = count_of("pins");
  std::set<const void*> places;
  for (int round = 0; round < 30; ++round) {
    const Tensor batch = next_batch(3 * mib + 1);
    ASSERT_TRUE(batch.storage().pin(gpu0));
    ASSERT_TRUE(is_pinned(batch.data()) && uploads_whole(batch));
    places.insert(batch.data());
  }
  EXPECT_LE(places.size(), 3);
  EXPECT_EQ(count_of("pins").value_or(0) - before.value_or(0), before ? places.size() : 0);
}

TEST_F(CudaPins, ABatchIsNotReusedWhileItsUploadIsQueued) {
  std::optional<Tensor> batch = next_batch(2 * mib);
  const Tensor result = room_for(*batch);
  batch->storage().pin(gpu0);
  Gate gate(stream);
  queue_copy(result, *batch, stream);
  batch.reset();
  bus.stats();
  worker.say(2 * mib);
  const Value next = bus.channel("batches").recv();
  gate.open();
  EXPECT_TRUE(is_all(result, 1));
}

TEST_F(CudaPins, AStorageOfAnotherSizeNeverLiesAcrossAnOldPin) {
  for (const std::int64_t bytes : {mib, 3 * mib, 2 * mib, std::int64_t{100}, 5 * mib}) {
    const Tensor batch = next_batch(bytes);
    EXPECT_TRUE(uploads_whole(batch));
    EXPECT_EQ(batch.storage().pin(gpu0), bytes != 100);
    EXPECT_TRUE(uploads_whole(batch));
  }
}

TEST_F(CudaPins, APinGoesWithThePagesThatItsOwnerGivesBackOrLeaves) {
  for (const bool is_killed : {false, true}) {
    const void* place = nullptr;
    {
      const Tensor batch = next_batch(4 * mib);
      EXPECT_FALSE(is_pinned(place = batch.data()));
      EXPECT_TRUE(batch.storage().pin(gpu0) && uploads_whole(batch));
    }
    if (is_killed) worker.kill();
    EXPECT_TRUE(eventually([&] { return !is_pinned(place); }));
  }
}

TEST_F(CudaPins, AForkedChildUsesAPinnedTensor) {
  std::optional<Tensor> batch = counting(bus, mib);
  ASSERT_TRUE(batch->storage().pin(gpu0));
  Child child = Child::fork([&](Link& /*parent*/) {
    EXPECT_TRUE(counts_from(*batch));
    batch.reset();
    EXPECT_TRUE(counts_from(counting(bus, mib)));
  });
  EXPECT_EQ(child.wait(), 0);
}

}  // namespace
}  // namespace tensorbus::testing
