#include <limits>
#include <numeric>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

constexpr std::int64_t largest = std::numeric_limits<std::int64_t>::max();

// Each element is its own offset in the storage.
Tensor numbered(const Dims& shape) {
  const auto count = std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
  const auto numbers = std::make_shared<Dims>(count);
  std::iota(numbers->begin(), numbers->end(), 0);
  return wrap(numbers->data(), shape, DType::int64, numbers);
}

std::int64_t between(std::int64_t low, std::int64_t high) {
  return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
}

// The offsets of a view's elements in row-major order, from the definition of strides.
Dims offsets_of(const Dims& shape, const Dims& strides, std::int64_t offset) {
  Dims offsets{offset};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    Dims longer;
    for (const std::int64_t start : offsets) {
      for (std::int64_t index = 0; index < shape[dim]; ++index)
        longer.push_back(start + index * strides[dim]);
    }
    offsets = longer;
  }
  return offsets;
}

Tensor any_view() {
  Tensor view = numbered({between(1, 4), between(1, 4), between(1, 6)});
  for (std::int64_t steps = between(0, 4); steps > 0; --steps) {
    const std::int64_t rank = std::ssize(view.shape());
    const std::int64_t dim = between(0, rank - 1);
    const std::int64_t choice = between(0, 3);
    if (choice == 0) view = view.transpose(dim, between(0, rank - 1));
    if (choice == 1) view = view.slice(dim, std::nullopt, std::nullopt, *rc::gen::element(-2, -1, 2));
    if (choice == 2) view = view.unsqueeze(dim);
    if (choice == 3) {
      Dims shape = view.shape();
      shape.insert(shape.begin(), 2);
      view = view.expand(shape);
    }
  }
  return view;
}

RC_GTEST_PROP(Views, AreAcceptedExactlyWhenEveryElementLiesInTheStorage, ()) {
  const Tensor base = numbered({24});
  Dims shape;
  Dims strides;
  for (std::int64_t rank = between(0, 3); rank > 0; --rank) {
    shape.push_back(between(0, 4));
    strides.push_back(between(-6, 6));
  }
  const std::int64_t offset = between(0, 26);
  const Dims offsets = offsets_of(shape, strides, offset);
  if (std::ranges::all_of(offsets, [](std::int64_t at) { return at >= 0 && at < 24; })) {
    RC_ASSERT(elements(base.as_strided(shape, strides, offset)) == offsets);
  } else {
    RC_ASSERT_THROWS_AS((void)base.as_strided(shape, strides, offset), Error);
  }
}

RC_GTEST_PROP(Views, ViewSucceedsExactlyWhenStridesCanExpressTheShape, ()) {
  const Tensor source = any_view();
  Dims shape;
  for (std::int64_t left = source.numel(); left > 1 || between(0, 3) == 0;) {
    const std::int64_t size = std::gcd(left, between(1, 12));
    shape.push_back(size == 1 && between(0, 1) == 0 ? left : size);
    left /= shape.back();
  }
  // The only strides that could work are the distances from the first element to its neighbours.
  const Dims wanted = elements(source);
  Dims strides(shape.size());
  for (std::size_t dim = shape.size(), step = 1; dim-- > 0; step *= static_cast<std::size_t>(shape[dim])) {
    if (shape[dim] > 1) strides[dim] = wanted[step] - wanted[0];
  }
  if (offsets_of(shape, strides, wanted[0]) == wanted) {
    RC_ASSERT(elements(source.view(shape)) == wanted);
  } else {
    RC_ASSERT_THROWS_AS((void)source.view(shape), Error);
  }
}

RC_GTEST_PROP(Views, ContiguousKeepsTheElements, ()) {
  const Tensor view = any_view();
  const Tensor packed = view.contiguous();
  const auto* data = packed.data<std::int64_t>();
  RC_ASSERT(Dims(data, data + packed.numel()) == offsets_of(view.shape(), view.strides(), view.offset()));
}

TEST(Views, SliceIsPythons) {
  const Tensor row = numbered({6});
  EXPECT_THAT(elements(row.slice(0, 1, 5, 2)), ElementsAre(1, 3));
  EXPECT_THAT(elements(row.slice(0, -2, 100)), ElementsAre(4, 5));
  EXPECT_THAT(elements(row.slice(-1, std::nullopt, std::nullopt, -2)), ElementsAre(5, 3, 1));
  EXPECT_THAT(elements(row.slice(0, 4, 1, -1)), ElementsAre(4, 3, 2));
  EXPECT_THAT(elements(row.slice(0, 2, -100, -1)), ElementsAre(2, 1, 0));
  EXPECT_THAT(elements(row.slice(0, 4, 2)), IsEmpty());
  EXPECT_THAT(elements(row.slice(0, -100, std::nullopt, -1)), IsEmpty());
  EXPECT_THAT(elements(row.slice(0, -largest - 1, largest, largest)), ElementsAre(0));
}

TEST(Views, HaveTorchsLayouts) {
  const Tensor cube = numbered({2, 3, 4});
  const auto layout = [](const Tensor& view) {
    return std::tuple(view.shape(), view.strides(), view.offset());
  };
  EXPECT_EQ(layout(cube.select(1, -1)), std::tuple(Dims{2, 4}, Dims{12, 1}, 8));
  EXPECT_EQ(layout(cube.permute({2, 0, 1})), std::tuple(Dims{4, 2, 3}, Dims{1, 12, 4}, 0));
  EXPECT_EQ(layout(cube.view({-1, 1, 4})), std::tuple(Dims{6, 1, 4}, Dims{4, 4, 1}, 0));
  EXPECT_EQ(layout(cube.unsqueeze(1)), std::tuple(Dims{2, 1, 3, 4}, Dims{12, 12, 4, 1}, 0));
  EXPECT_EQ(layout(cube.unsqueeze(-1).squeeze(0)), std::tuple(Dims{2, 3, 4, 1}, Dims{12, 4, 1, 1}, 0));
  EXPECT_EQ(layout(cube.slice(1, 1, 2).squeeze()), std::tuple(Dims{2, 4}, Dims{12, 1}, 4));
  EXPECT_EQ(layout(cube.slice(1, 1, 2).expand({5, -1, 7, 4})),
            std::tuple(Dims{5, 2, 7, 4}, Dims{0, 12, 0, 1}, 4));
  EXPECT_EQ(layout(numbered({}).view({1, 1})), std::tuple(Dims{1, 1}, Dims{1, 1}, 0));
  EXPECT_EQ(layout(numbered({0, 3}).view({3, 0, 2})), std::tuple(Dims{3, 0, 2}, Dims{2, 2, 1}, 0));
  EXPECT_TRUE(cube.with_flags({.requires_grad = true}).select(0, 0).flags().requires_grad);
}

TEST(Views, ThatCannotBeMadeSayWhy) {
  const Tensor matrix = numbered({2, 3});
  EXPECT_FAILS(matrix.select(2, 0), invalid_argument, "dim 2 is out of range");
  EXPECT_FAILS(matrix.select(1, 3), invalid_argument, "index 3 is out of range");
  EXPECT_FAILS(matrix.slice(0, 0, 1, 0), invalid_argument, "step cannot be 0");
  EXPECT_FAILS(matrix.permute({0, 0}), invalid_argument, "each of 2 dims once");
  EXPECT_FAILS(matrix.view({4, -1}), invalid_argument, "6 elements as shape [4, -1]");
  EXPECT_FAILS(matrix.view({-1, -1}), invalid_argument, "[-1, -1]");
  EXPECT_FAILS(matrix.transpose(0, 1).view({6}), invalid_argument, "Call contiguous() first");
  EXPECT_FAILS(matrix.expand({4, 3}), invalid_argument, "cannot expand shape [2, 3] to [4, 3]");
  EXPECT_FAILS(matrix.as_strided({7}, {1}), invalid_argument, "outside its storage of 48 bytes");
  EXPECT_FAILS(matrix.as_strided({2}, {1}, -1), invalid_argument, "negative");
  EXPECT_FAILS(matrix.as_strided({2}, {1, 1}), invalid_argument, "2 strides");
}

TEST(Views, NeverOverflow) {
  const Tensor matrix = numbered({2, 3});
  EXPECT_FAILS(matrix.as_strided({5}, {std::int64_t{1} << 62}), invalid_argument, "outside");
  EXPECT_FAILS(matrix.as_strided({2, 2}, {largest, -largest}), invalid_argument, "outside");
  EXPECT_FAILS(matrix.as_strided({1}, {1}, largest), invalid_argument, "outside");
  EXPECT_FAILS(matrix.expand({largest, 2, 3}), invalid_argument, "overflows");
  EXPECT_FAILS(matrix.slice(0, 0, 2, largest), invalid_argument, "overflows");
  EXPECT_FAILS(matrix.as_strided(Dims(65, 1), Dims(65, 1)), invalid_argument, "past the limit of 64");
  EXPECT_THAT(elements(matrix.as_strided({1, 2}, {largest, 2})), ElementsAre(0, 2));
}

}  // namespace
}  // namespace tensorbus::testing
