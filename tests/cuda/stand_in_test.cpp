// A suite that passes against a lenient stand-in would prove little.
#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

class StandIn : public CudaTest {
 protected:
  void SetUp() override {
    if (!count_of("opens")) GTEST_SKIP() << "the driver is real";
  }
};

TEST_F(StandIn, RefusesWhatTheDriversDocsRefuse) {
  const auto block = gpu_memory(2 * mib);
  CUdeviceptr start = 0;
  EXPECT_EQ(cuMemAlloc(&start, 64), CUDA_ERROR_INVALID_CONTEXT);
  on_gpu(0, [&] {
    CUipcMemHandle own{};
    EXPECT_EQ(cuIpcGetMemHandle(&own, reinterpret_cast<CUdeviceptr>(block.get() + 512)),
              CUDA_ERROR_INVALID_VALUE);
    must(cuIpcGetMemHandle(&own, reinterpret_cast<CUdeviceptr>(block.get())));
    EXPECT_EQ(cuIpcOpenMemHandle(&start, own, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
              CUDA_ERROR_INVALID_CONTEXT);

    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemGenericAllocationHandle handle = 0;
    EXPECT_EQ(cuMemCreate(&handle, mib, &properties, 0), CUDA_ERROR_INVALID_VALUE);
    must(cuMemCreate(&handle, 4 * mib, &properties, 0));
    int descriptor = -1;
    EXPECT_EQ(cuMemExportToShareableHandle(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
              CUDA_ERROR_INVALID_VALUE);
    must(cuMemAddressReserve(&start, 4 * mib, 0, 0, 0));
    EXPECT_EQ(cuMemMap(start, 2 * mib, 2 * mib, handle, 0), CUDA_ERROR_NOT_SUPPORTED);
    must(cuMemMap(start, 4 * mib, 0, handle, 0));
    EXPECT_EQ(cuMemsetD8Async(start, 0, 1, nullptr), CUDA_ERROR_INVALID_VALUE) << "no access was granted";
    EXPECT_EQ(cuMemUnmap(start, 2 * mib), CUDA_ERROR_INVALID_VALUE);
  });
}

TEST_F(StandIn, DoesNoWorkUntilSomethingWaitsForThatStream) {
  const auto block = gpu_memory(64);
  const Tensor tensor = wrap(block.get(), {64}, DType::uint8, gpu0);
  CUstream stream = side_stream();
  queue_fill(tensor, 1, stream);
  finish(nullptr);
  EXPECT_TRUE(is_all(tensor, 0xA5));
  finish(stream);
  EXPECT_TRUE(is_all(tensor, 1));
}

TEST_F(StandIn, AbortsAProcessThatFreesABlockWhichAnotherHasOpen) {
  Child careless = Child::spawn([](Link& parent) {
    auto block = gpu_memory(2 * mib);
    connect().put("loan", connect().borrow(block.get(), {64}, DType::uint8, nullptr));
    parent.hear();
  });
  const Value opened = bus.get("loan", forever);
  careless.say();
  EXPECT_EQ(careless.wait(), 128 + SIGABRT);
}

}  // namespace
}  // namespace tensorbus::testing
