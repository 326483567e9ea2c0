// The library beside an engine that captures graphs, and that needs its cores.
#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

class Capture {
 public:
  explicit Capture(unsigned stream_flags = CU_STREAM_NON_BLOCKING) {
    on_gpu(0, [&] {
      must(cuStreamCreate(&stream, stream_flags));
      must(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    });
  }

  [[nodiscard]] bool ends_whole() const {
    CUresult result = CUDA_SUCCESS;
    CUgraph graph = nullptr;
    on_gpu(0, [&] { result = cuStreamEndCapture(stream, &graph); });
    return result == CUDA_SUCCESS;
  }

  CUstream stream = nullptr;
};

class Captures : public CudaTest {
 protected:
  // Nothing shows that the library's thread has come to its wait, so this gives it many chances to go past.
  bool keeps_its_storage() {
    for (int look = 0; look < 500; ++look) {
      if (bus.stats().storages != 1) return false;
    }
    return true;
  }

  Tensor received() {
    bus.channel("jobs").send(make(bus, Sort::owned, mib, 3));
    return bus.channel("jobs").recv().tensor();
  }
};

TEST_F(Captures, TheDriverSpoilsOneAsItsDocsSay) {
  const auto spoils = [](const std::function<void(CUstream)>& call, unsigned flags = CU_STREAM_NON_BLOCKING) {
    const Capture capture(flags);
    std::thread([&] { on_gpu(0, [&] { call(capture.stream); }); }).join();
    return !capture.ends_whole();
  };
  const auto relaxed = [](CUresult (*call)(CUstream)) {
    return [call](CUstream captured) {
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
      must(cuThreadExchangeStreamCaptureMode(&mode));
      call(captured);
    };
  };
  const auto allocate = [](CUstream /*any*/) {
    CUdeviceptr start = 0;
    return cuMemAlloc(&start, mib);
  };
  EXPECT_TRUE(spoils(allocate));
  EXPECT_FALSE(spoils(relaxed(allocate)));
  EXPECT_TRUE(spoils(relaxed([](CUstream /*any*/) { return cuCtxSynchronize(); })));
  EXPECT_TRUE(spoils(relaxed(cuStreamQuery)));
  EXPECT_TRUE(
      spoils(relaxed([](CUstream /*any*/) { return cuStreamSynchronize(nullptr); }), CU_STREAM_DEFAULT));
}

TEST_F(Captures, ADropInAScopeWaitsForItsEnd) {
  std::optional<Tensor> tensor = received();
  {
    const CaptureScope scope;
    const Capture capture;
    tensor.reset();
    EXPECT_TRUE(keeps_its_storage());
    EXPECT_TRUE(capture.ends_whole());
  }
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Captures, DropsJustBeforeScopesSpoilNone) {
  for (int round = 0; round < 200; ++round) {
    received();
    const CaptureScope scope;
    const Capture capture;
    std::this_thread::yield();
    ASSERT_TRUE(capture.ends_whole());
  }
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Captures, OneOnABlockingStreamNeedsNoScope) {
  std::optional<Tensor> tensor = make(bus, Sort::owned, mib, 3);
  bus.cancel(bus.ticket(*tensor));
  const Capture capture(CU_STREAM_DEFAULT);
  tensor.reset();
  EXPECT_TRUE(keeps_its_storage());
  EXPECT_TRUE(capture.ends_whole());
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Captures, AnotherThreadMayAllocateCopyLendAndReceive) {
  const Child sender = Child::spawn([](Link& parent) {
    Bus own = connect();
    own.put("theirs", List{make(own, Sort::owned, mib, 1), make(own, Sort::borrowed, mib, 2)});
    parent.say_and_hang();
  });
  sender.hear();
  const auto memory = gpu_memory(2 * mib);
  const Tensor mine = filled(wrap(memory.get(), {mib}, DType::uint8, gpu0), 7);
  const Tensor on_host = bus.zeros({mib}, DType::uint8);
  Value theirs;
  {
    const CaptureScope scope;
    const Capture capture;
    std::thread([&] {
      bus.put("mine", List{mine, bus.zeros({4 * mib}, DType::uint8, gpu0),
                           bus.borrow(memory.get(), {mib}, DType::uint8, memory)});
      on_host.storage().pin(gpu0);
      theirs = bus.get("theirs");
    }).join();
    EXPECT_TRUE(capture.ends_whole());
  }
  EXPECT_TRUE(is_all(bus.get("mine").list().at(0).tensor(), 7));
  EXPECT_TRUE(is_all(theirs.list().at(1).tensor(), 2));
}

TEST_F(Captures, ASendFromTheCapturedStreamIsRefused) {
  const Tensor tensor = make(bus, Sort::owned, mib, 3);
  const CaptureScope scope;
  const Capture capture;
  EXPECT_FAILS(bus.put("early", tensor, {.stream = capture.stream}), invalid_argument,
               "while a graph is captured");
  EXPECT_FAILS(wait_for_all_streams(gpu0), invalid_argument, "captures a graph");
  EXPECT_TRUE(capture.ends_whole());
}

class GpuWaits : public CudaTest {};

TEST_F(GpuWaits, NoneSpins) {
  if (!count_of("spins")) GTEST_SKIP() << "the driver is real, and the kit's `settle` measures this";
  const auto memory = gpu_memory(2 * mib);
  const Tensor mine = wrap(memory.get(), {mib}, DType::uint8, gpu0);
  CUstream stream = side_stream();
  const auto before = count_of("spins");
  queue_fill(mine, 1, stream);
  bus.put("copy", mine, {.stream = stream});
  queue_fill(bus.get("copy").tensor(), 2, stream);
  bus.delete_name("copy");
  EXPECT_TRUE(storages_become(0));
  EXPECT_EQ(count_of("spins"), before);
  queue_fill(mine, 3, stream);
  finish(stream);
  EXPECT_GT(count_of("spins"), before);
}

TEST_F(GpuWaits, ADriverThatCannotRecordAContextStillWaitsForEveryStream) {
  if (!count_of("spins")) GTEST_SKIP() << "the driver is real";
  setenv("STAND_IN_CUDA_BEFORE_12_5", "1", 1);  // NOLINT(concurrency-mt-unsafe): no thread has started.
  const auto memory = gpu_memory(2 * mib);
  const Tensor mine = wrap(memory.get(), {mib}, DType::uint8, gpu0);
  queue_fill(mine, 1, side_stream());
  wait_for_all_streams(gpu0);
  EXPECT_EQ(count_of("spins"), 1);
  EXPECT_TRUE(is_all(mine, 1));
}

class Rdma : public CudaTest {};

TEST_F(Rdma, OwnedMemoryCanBeRegisteredWhereItsGpuAllowsThat) {
  for (int index = 0; index < gpu_count(); ++index) {
    const Tensor owned = bus.empty({mib}, DType::uint8, Device::cuda(index));
    on_gpu(index, [&] {
      int is_allowed = 0;
      int is_capable = 0;
      must(cuDeviceGetAttribute(&is_allowed, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                                index));
      must(cuPointerGetAttribute(&is_capable, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
                                 reinterpret_cast<CUdeviceptr>(owned.data<void>())));
      EXPECT_EQ(is_capable, is_allowed);
    });
  }
}

}  // namespace
}  // namespace tensorbus::testing
