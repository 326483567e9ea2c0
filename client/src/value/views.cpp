#include <tensorbus/tensor.h>

#include <algorithm>
#include <numeric>

#include <fmt/ranges.h>

#include "base/errors.h"
#include "client/src/value/storage_state.h"

namespace tensorbus {
namespace {

using base::invalid;
using detail::Access;
using proto::checked_add;
using proto::checked_multiply;

// A number from -count to count - 1, as one from 0.
std::int64_t position(std::int64_t number, std::int64_t count, std::string_view what) {
  if (number < -count || number >= count)
    throw invalid("{} {} is out of range for {} of them", what, number, count);
  return number < 0 ? number + count : number;
}

std::size_t dim_index(std::int64_t dim, std::size_t rank) {
  return static_cast<std::size_t>(position(dim, static_cast<std::int64_t>(rank), "dim"));
}

Dims without(Dims dims, std::size_t index) {
  dims.erase(dims.begin() + static_cast<std::ptrdiff_t>(index));
  return dims;
}

Dims with(Dims dims, std::size_t index, std::int64_t number) {
  dims.insert(dims.begin() + static_cast<std::ptrdiff_t>(index), number);
  return dims;
}

// Only a view with no elements can be moved to before its storage, and then its offset does not matter.
std::int64_t moved_offset(const Tensor& tensor, std::size_t dim, std::int64_t index) {
  return std::max<std::int64_t>(checked_add(tensor.offset(), checked_multiply(index, tensor.strides()[dim])),
                                0);
}

void infer_size(Dims& shape, std::int64_t numel) {
  const Dims asked = shape;
  const auto unknown = std::ranges::find(shape, -1);
  if (unknown != shape.end()) *unknown = 1;
  if (std::ranges::count(shape, -1) > 0)
    throw invalid("shape [{}] has more than one -1", fmt::join(asked, ", "));
  const std::int64_t known = proto::Layout::dense(DType::uint8, shape).numel();
  if (unknown != shape.end() && known != 0 && numel % known == 0) {
    *unknown = numel / known;
  } else if (unknown != shape.end() || known != numel) {
    throw invalid("cannot view {} elements as shape [{}]", numel, fmt::join(asked, ", "));
  }
}

// Works outwards from the last dim. A run of old dims that steps evenly through memory can be cut into new
// dims in any way, but no new dim can span two runs.
std::optional<Dims> strides_for(const Dims& shape, const Tensor& tensor) {
  const Tensor old = tensor.squeeze();
  std::size_t old_dims_left = old.shape().size();
  std::int64_t uncut = 1;
  std::int64_t stride = 1;
  Dims strides(shape.size());
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (uncut == 1 && old_dims_left > 0 && (shape[dim] != 1 || dim + 1 == shape.size())) {
      stride = old.strides()[old_dims_left - 1];
      while (old_dims_left > 0 && old.strides()[old_dims_left - 1] == checked_multiply(stride, uncut)) {
        uncut *= old.shape()[--old_dims_left];
      }
    }
    if (uncut % shape[dim] != 0) return std::nullopt;
    strides[dim] = stride;
    stride = checked_multiply(stride, shape[dim]);
    uncut /= shape[dim];
  }
  return strides;
}

}  // namespace

Tensor Tensor::as_strided(Dims shape, Dims strides, std::optional<std::int64_t> offset) const {
  auto layout = proto::Layout::make(dtype(), std::move(shape), std::move(strides),
                                    offset.value_or(this->offset()), storage().size_bytes());
  return Access::tensor(Access::state(storage()), std::move(layout), flags(), stands_for());
}

Tensor Tensor::with_flags(TensorFlags flags) const {
  return Access::tensor(Access::state(storage()), state_->layout, flags, stands_for());
}

Tensor Tensor::slice(std::int64_t dim, std::optional<std::int64_t> start, std::optional<std::int64_t> stop,
                     std::int64_t step) const {
  if (step == 0) throw invalid("a slice's step cannot be 0");
  const std::size_t axis = dim_index(dim, shape().size());
  const std::int64_t size = shape()[axis];
  const std::int64_t lowest = step > 0 ? 0 : -1;
  const std::int64_t highest = lowest + size;
  const auto bound = [&](std::optional<std::int64_t> given, std::int64_t otherwise) {
    return given ? std::clamp(*given < 0 ? *given + size : *given, lowest, highest) : otherwise;
  };
  const std::int64_t first = bound(start, step > 0 ? lowest : highest);
  const std::int64_t last = bound(stop, step > 0 ? highest : lowest);
  const std::int64_t direction = step > 0 ? 1 : -1;

  Dims sizes = shape();
  Dims steps = strides();
  sizes[axis] = (last - first) * direction > 0 ? (last - first - direction) / step + 1 : 0;
  steps[axis] = checked_multiply(steps[axis], step);
  return as_strided(std::move(sizes), std::move(steps), moved_offset(*this, axis, first));
}

Tensor Tensor::select(std::int64_t dim, std::int64_t index) const {
  const std::size_t gone = dim_index(dim, shape().size());
  return as_strided(without(shape(), gone), without(strides(), gone),
                    moved_offset(*this, gone, position(index, shape()[gone], "index")));
}

Tensor Tensor::transpose(std::int64_t first_dim, std::int64_t second_dim) const {
  Dims order(shape().size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[dim_index(first_dim, order.size())], order[dim_index(second_dim, order.size())]);
  return permute(order);
}

Tensor Tensor::permute(const Dims& order) const {
  const std::size_t rank = shape().size();
  std::vector<bool> seen(rank);
  Dims sizes;
  Dims steps;
  for (const std::int64_t dim : order) {
    const std::size_t index = dim_index(dim, rank);
    seen[index] = true;
    sizes.push_back(shape()[index]);
    steps.push_back(strides()[index]);
  }
  if (order.size() != rank || std::count(seen.begin(), seen.end(), false) > 0) {
    throw invalid("[{}] does not name each of {} dims once", fmt::join(order, ", "), rank);
  }
  return as_strided(std::move(sizes), std::move(steps));
}

Tensor Tensor::view(Dims shape) const {
  infer_size(shape, numel());
  if (shape == this->shape()) return *this;
  std::optional<Dims> steps =
      numel() == 0 ? proto::Layout::dense(dtype(), shape).strides() : strides_for(shape, *this);
  if (!steps) {
    throw invalid("cannot view shape [{}] with strides [{}] as shape [{}]. Call contiguous() first.",
                  fmt::join(this->shape(), ", "), fmt::join(strides(), ", "), fmt::join(shape, ", "));
  }
  return as_strided(std::move(shape), std::move(*steps));
}

Tensor Tensor::expand(Dims shape) const {
  const Dims& old = this->shape();
  const auto refusal = [&] {
    return invalid("cannot expand shape [{}] to [{}]", fmt::join(old, ", "), fmt::join(shape, ", "));
  };
  if (shape.size() < old.size()) throw refusal();
  const std::size_t added = shape.size() - old.size();
  Dims sizes = shape;
  Dims steps(shape.size(), 0);
  for (std::size_t dim = 0; dim < old.size(); ++dim) {
    if (shape[added + dim] == -1 || shape[added + dim] == old[dim]) {
      sizes[added + dim] = old[dim];
      steps[added + dim] = strides()[dim];
    } else if (old[dim] != 1) {
      throw refusal();
    }
  }
  return as_strided(std::move(sizes), std::move(steps));
}

Tensor Tensor::squeeze(std::optional<std::int64_t> dim) const {
  const std::size_t rank = shape().size();
  const std::size_t only = dim ? dim_index(*dim, rank) : rank;
  Dims sizes;
  Dims steps;
  for (std::size_t index = 0; index < rank; ++index) {
    if (shape()[index] == 1 && (!dim || index == only)) continue;
    sizes.push_back(shape()[index]);
    steps.push_back(strides()[index]);
  }
  return as_strided(std::move(sizes), std::move(steps));
}

Tensor Tensor::unsqueeze(std::int64_t dim) const {
  const std::size_t index = dim_index(dim, shape().size() + 1);
  const std::int64_t stride = index < shape().size() ? checked_multiply(shape()[index], strides()[index]) : 1;
  return as_strided(with(shape(), index, 1), with(strides(), index, stride));
}

}  // namespace tensorbus
