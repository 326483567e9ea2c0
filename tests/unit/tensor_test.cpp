#include <array>

#include <dlpack/dlpack.h>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

class PrivateTensor : public ::testing::Test {
 protected:
  std::array<std::int64_t, 6> numbers{0, 1, 2, 3, 4, 5};
  Tensor matrix = wrap(numbers.data(), {2, 3}, DType::int64);
};

TEST_F(PrivateTensor, IsTheCallersMemoryAndHasNoId) {
  EXPECT_EQ(matrix.select(0, 1).data<std::int64_t>(), &numbers[3]);
  EXPECT_EQ(matrix.storage().id(), std::nullopt);
  EXPECT_EQ(matrix.storage().size_bytes(), 48);
  EXPECT_FAILS(wrap(static_cast<void*>(nullptr), {1}, DType::int8), invalid_argument, "null pointer");
}

TEST_F(PrivateTensor, GivesItsDataOnlyAsItsOwnType) {
  EXPECT_FAILS(matrix.data<double>(), invalid_argument, "int64 tensor as float64");
  const Tensor halves = wrap(numbers.data(), {4}, DType::bfloat16);
  EXPECT_EQ(halves.data<std::uint16_t>(), halves.data());
  EXPECT_FAILS(halves.data<float>(), invalid_argument, "a type of 4 bytes");
}

TEST_F(PrivateTensor, OverConstMemoryCannotBeWritten) {
  const Tensor fixed = wrap(std::as_const(numbers).data(), {6}, DType::int64);
  EXPECT_EQ(fixed.data<const std::int64_t>(), numbers.data());
  EXPECT_FAILS(fixed.data<std::int64_t>(), permission_denied, "readonly");
}

TEST_F(PrivateTensor, ContiguousCopiesOnlyWhenItMust) {
  EXPECT_EQ(matrix.select(0, 1).contiguous().storage(), matrix.storage());
  const Tensor copy = matrix.transpose(0, 1).contiguous();
  EXPECT_NE(copy.storage(), matrix.storage());
  EXPECT_THAT(copy.strides(), ElementsAre(2, 1));
  EXPECT_THAT(elements(copy), ElementsAre(0, 3, 1, 4, 2, 5));
}

TEST_F(PrivateTensor, DLPackHasTheViewAndKeepsItsMemory) {
  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> watcher = owner;
  DLManagedTensor* exported =
      wrap(numbers.data(), {2, 3}, DType::int64, std::move(owner)).slice(1, 1, 3).transpose(0, 1).to_dlpack();
  const DLTensor& view = exported->dl_tensor;
  EXPECT_EQ(view.data, &numbers[1]);
  EXPECT_EQ(view.byte_offset, 0);
  EXPECT_EQ(view.device.device_type, kDLCPU);
  EXPECT_THAT(Dims(view.shape, view.shape + view.ndim), ElementsAre(2, 2));
  EXPECT_THAT(Dims(view.strides, view.strides + view.ndim), ElementsAre(1, 3));
  EXPECT_FALSE(watcher.expired());
  exported->deleter(exported);
  EXPECT_TRUE(watcher.expired());
}

TEST_F(PrivateTensor, DLPackTypesFollowTheStandard) {
  const auto type_of = [&](DType dtype) {
    DLManagedTensor* exported = wrap(numbers.data(), {1}, dtype).to_dlpack();
    const DLDataType type = exported->dl_tensor.dtype;
    exported->deleter(exported);
    return Dims{type.code, type.bits, type.lanes};
  };
  EXPECT_THAT(type_of(DType::boolean), ElementsAre(6, 8, 1));
  EXPECT_THAT(type_of(DType::uint16), ElementsAre(1, 16, 1));
  EXPECT_THAT(type_of(DType::bfloat16), ElementsAre(4, 16, 1));
  EXPECT_THAT(type_of(DType::complex128), ElementsAre(5, 128, 1));
  EXPECT_THAT(type_of(DType::float8_e4m3fn), ElementsAre(10, 8, 1));
  EXPECT_THAT(type_of(DType::float4_e2m1fn_x2), ElementsAre(17, 4, 2));
  EXPECT_FAILS(type_of(DType::longdouble), invalid_argument, "no type for longdouble");
  EXPECT_FAILS(matrix.with_flags({.negative = true}).to_dlpack(), invalid_argument, "negative");
}

TEST(DTypes, HaveTheNamesAndSizesOfTorchAndNumPy) {
  EXPECT_EQ(to_string(DType::boolean), "bool");
  EXPECT_EQ(to_string(DType::float8_e8m0fnu), "float8_e8m0fnu");
  EXPECT_EQ(to_string(DType::uint7), "uint7");
  EXPECT_EQ(item_size(DType::complex32), 4);
  EXPECT_EQ(item_size(DType::bfloat16), 2);
  EXPECT_FAILS(item_size(static_cast<DType>(200)), invalid_argument, "200 is not a dtype");
}

}  // namespace
}  // namespace tensorbus::testing
