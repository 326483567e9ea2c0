#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <tensorbus/dtype.h>

namespace tensorbus::proto {

using Dims = std::vector<std::int64_t>;

// The bytes of a storage from a view's lowest element to the end of its highest.
struct Extent {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] std::uint64_t bytes() const { return end - begin; }
};

// These throw invalid_argument on overflow.
std::int64_t checked_add(std::int64_t left, std::int64_t right);
std::int64_t checked_multiply(std::int64_t left, std::int64_t right);

// Throws invalid_argument unless every element lies inside storage_bytes.
// A view with no elements has an empty extent, and may have any offset that is not negative.
Extent check_view(DType dtype, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                  std::int64_t offset, std::uint64_t storage_bytes);

// A view that check_view has passed. Code that takes one checks nothing again.
class Layout {
 public:
  static Layout make(DType dtype, Dims shape, Dims strides, std::int64_t offset, std::uint64_t storage_bytes);
  // Row-major from offset 0, for a storage of extent().end bytes.
  static Layout dense(DType dtype, Dims shape);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] const Dims& strides() const { return strides_; }
  [[nodiscard]] std::int64_t offset() const { return offset_; }
  [[nodiscard]] Extent extent() const { return extent_; }
  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] bool is_contiguous() const;

 private:
  Layout(DType dtype, Dims shape, Dims strides, std::int64_t offset, Extent extent);

  DType dtype_;
  Dims shape_;
  Dims strides_;
  std::int64_t offset_;
  Extent extent_;
};

}  // namespace tensorbus::proto
