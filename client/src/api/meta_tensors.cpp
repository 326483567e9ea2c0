// What a tensor can do because its storage is meta.
#include <algorithm>
#include <limits>
#include <numeric>

#include "client/src/api/bus_state.h"
#include "client/src/memory/allocation.h"

namespace tensorbus {
namespace {

using detail::Access;
using proto::Layout;

constexpr std::uint64_t largest_storage = std::numeric_limits<std::int64_t>::max();

void check_is_meta(const Tensor& tensor, std::string_view action) {
  if (tensor.storage().kind() != StorageKind::meta) throw base::invalid("only a meta tensor can {}", action);
}

// Whether some order of its dims is row-major.
bool has_no_gap_or_overlap(const Tensor& tensor) {
  Dims order(tensor.shape().size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater<>(),
                    [&](std::int64_t dim) { return tensor.strides()[static_cast<std::size_t>(dim)]; });
  return tensor.permute(order).is_contiguous();
}

Tensor in_new_storage(const Tensor& tensor, DType dtype, std::optional<Device> stands_for) {
  Layout layout = has_no_gap_or_overlap(tensor)
                      ? Layout::make(dtype, tensor.shape(), tensor.strides(), 0, largest_storage)
                      : Layout::dense(dtype, tensor.shape());
  auto storage =
      detail::allocate_meta(detail::memory_of(*Access::state(tensor.storage())), layout.extent().end);
  return Access::tensor(std::move(storage), std::move(layout), tensor.flags(), stands_for);
}

}  // namespace

std::optional<Device> Tensor::stands_for() const { return state_->stands_for; }

Device Tensor::device() const { return state_->stands_for ? *state_->stands_for : storage().device(); }

Tensor Tensor::standing_for(std::optional<Device> device) const {
  check_is_meta(*this, "stand for a device");
  if (device && !device->is_other() && device->index() < 0)
    throw base::invalid("there is no cuda:{} to stand for", device->index());
  return Access::tensor(Access::state(storage()), state_->layout, flags(), device);
}

Tensor Tensor::to(Device device) const {
  if (device == this->device()) return *this;
  check_is_meta(*this, "change its device");
  const Tensor moved = in_new_storage(*this, dtype(), std::nullopt);
  return device == Device::meta() ? moved : moved.standing_for(device);
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == this->dtype()) return *this;
  check_is_meta(*this, "change its dtype");
  return in_new_storage(*this, dtype, stands_for());
}

Tensor& Tensor::set_storage(const Storage& storage, std::int64_t offset, Dims shape, Dims strides) {
  const bool is_meta = storage.kind() == StorageKind::meta;
  Layout layout = Layout::make(dtype(), std::move(shape), std::move(strides), offset,
                               is_meta ? largest_storage : storage.size_bytes());
  if (is_meta) Access::state(storage)->grow(layout.extent().end);
  return *this = Access::tensor(Access::state(storage), std::move(layout), flags(),
                                is_meta ? stands_for() : std::nullopt);
}

}  // namespace tensorbus
