#include "proto/layout.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include <fmt/ranges.h>

#include "base/errors.h"
#include "proto/limits.h"

namespace tensorbus::proto {
namespace {

// After this, no product of some of the sizes and the item size overflows.
void check_shape(DType dtype, std::span<const std::int64_t> shape) {
  if (shape.size() > max_rank) throw base::invalid("rank {} is past the limit of {}", shape.size(), max_rank);
  auto bytes = static_cast<std::int64_t>(item_size(dtype));
  for (const std::int64_t size : shape) {
    if (size < 0) throw base::invalid("shape [{}] has a negative size", fmt::join(shape, ", "));
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      throw base::invalid("shape [{}] of {} overflows a 64-bit size", fmt::join(shape, ", "),
                          to_string(dtype));
    }
  }
}

}  // namespace

std::int64_t checked_add(std::int64_t left, std::int64_t right) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(left, right, &sum))
    throw base::invalid("{} + {} overflows 64 bits", left, right);
  return sum;
}

std::int64_t checked_multiply(std::int64_t left, std::int64_t right) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product))
    throw base::invalid("{} * {} overflows 64 bits", left, right);
  return product;
}

Extent check_view(DType dtype, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                  std::int64_t offset, std::uint64_t storage_bytes) {
  check_shape(dtype, shape);
  if (strides.size() != shape.size()) {
    throw base::invalid("a shape of rank {} cannot have {} strides", shape.size(), strides.size());
  }
  if (offset < 0) throw base::invalid("offset {} is negative", offset);
  if (std::ranges::find(shape, 0) != shape.end()) return {};

  // 128 bits hold these sums: the sizes multiply to less than 2^63, and so add up to less than that.
  __int128_t lowest = offset;
  __int128_t highest = offset;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    (strides[dim] < 0 ? lowest : highest) += static_cast<__int128_t>(shape[dim] - 1) * strides[dim];
  }
  const std::size_t item = item_size(dtype);
  const __int128_t elements = storage_bytes / item;
  if (lowest < 0 || highest >= elements) {
    throw base::invalid(
        "a {} view with shape [{}], strides [{}] and offset {} reaches outside its storage of {} bytes",
        to_string(dtype), fmt::join(shape, ", "), fmt::join(strides, ", "), offset, storage_bytes);
  }
  return {static_cast<std::uint64_t>(lowest) * item, static_cast<std::uint64_t>(highest + 1) * item};
}

Layout::Layout(DType dtype, Dims shape, Dims strides, std::int64_t offset, Extent extent)
    : dtype_(dtype),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      offset_(offset),
      extent_(extent) {}

Layout Layout::make(DType dtype, Dims shape, Dims strides, std::int64_t offset, std::uint64_t storage_bytes) {
  const Extent extent = check_view(dtype, shape, strides, offset, storage_bytes);
  return {dtype, std::move(shape), std::move(strides), offset, extent};
}

Layout Layout::dense(DType dtype, Dims shape) {
  check_shape(dtype, shape);
  Dims strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return make(dtype, std::move(shape), std::move(strides), 0, std::numeric_limits<std::int64_t>::max());
}

std::int64_t Layout::numel() const {
  return std::accumulate(shape_.begin(), shape_.end(), std::int64_t{1}, std::multiplies<>());
}

bool Layout::is_contiguous() const {
  if (numel() == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t dim = shape_.size(); dim-- > 0;) {
    if (shape_[dim] != 1 && strides_[dim] != expected) return false;
    expected *= shape_[dim];
  }
  return true;
}

}  // namespace tensorbus::proto
