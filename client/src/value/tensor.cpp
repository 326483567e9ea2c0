#include <tensorbus/tensor.h>

#include <cstring>

#include "base/errors.h"
#include "client/src/value/storage_state.h"

namespace tensorbus {
namespace {

using detail::Access;
using detail::SharedStorage;
using detail::StorageState;

bool has_builtin_type(DType dtype) {
  const bool half_width = dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::complex32;
  return dtype <= DType::clongdouble && !half_width;
}

SharedStorage private_storage(void* data, std::uint64_t bytes, bool readonly,
                              std::shared_ptr<const void> owner, Device device = Device::cpu()) {
  if (data == nullptr && bytes > 0) throw base::invalid("a null pointer cannot hold {} bytes", bytes);
  if (device.kind() == StorageKind::meta) throw base::invalid("{} has no memory to wrap", device.name());
  const proto::DeviceId uuid =
      device.kind() == StorageKind::cuda ? cuda::Gpu::at(device.index()).uuid() : proto::host;
  return std::make_shared<StorageState>(
      proto::StorageSpec{.id = {}, .kind = device.kind(), .bytes = bytes, .device = uuid},
      static_cast<std::byte*>(data), readonly, std::move(owner));
}

Tensor wrap_memory(void* data, Dims shape, DType dtype, bool readonly, std::shared_ptr<const void> owner,
                   Device device = Device::cpu()) {
  proto::Layout layout = proto::Layout::dense(dtype, std::move(shape));
  SharedStorage storage = private_storage(data, layout.extent().end, readonly, std::move(owner), device);
  return Access::tensor(std::move(storage), std::move(layout));
}

// Copies a view in row-major order, one run of adjacent elements at a time.
class Gather {
 public:
  explicit Gather(const Tensor& tensor)
      : shape_(tensor.shape()),
        strides_(tensor.strides()),
        item_(static_cast<std::int64_t>(item_size(tensor.dtype()))),
        outer_rank_(shape_.size()) {
    for (; outer_rank_ > 0 && (shape_[outer_rank_ - 1] == 1 || strides_[outer_rank_ - 1] == run_);
         --outer_rank_) {
      run_ *= shape_[outer_rank_ - 1];
    }
  }

  // Returns the end of what it wrote.
  std::byte* copy(const std::byte* from, std::byte* to, std::size_t dim = 0) const {
    if (dim == outer_rank_)
      return static_cast<std::byte*>(mempcpy(to, from, static_cast<std::size_t>(run_ * item_)));
    for (std::int64_t index = 0; index < shape_[dim]; ++index) {
      to = copy(from + index * strides_[dim] * item_, to, dim + 1);
    }
    return to;
  }

 private:
  const Dims& shape_;
  const Dims& strides_;
  std::int64_t item_;
  std::size_t outer_rank_;
  std::int64_t run_ = 1;
};

// The library has no kernels, so a view with gaps is gathered on the host.
void download(const Tensor& tensor, std::byte* destination) {
  StorageState& storage = *Access::state(tensor.storage());
  const proto::Extent extent = Access::layout(tensor).extent();
  std::vector<std::byte> covered(tensor.is_contiguous() ? 0 : extent.bytes());
  cuda::Gpu& gpu = cuda::Gpu::with(storage.spec.device);
  gpu.wait_for(Stream());
  gpu.queue_download(covered.empty() ? destination : covered.data(),
                     {storage.address() + extent.begin, extent.bytes()});
  gpu.finish_queued();
  if (covered.empty()) return;
  const std::uint64_t first = static_cast<std::uint64_t>(tensor.offset()) * item_size(tensor.dtype());
  Gather(tensor).copy(covered.data() + (first - extent.begin), destination);
}

}  // namespace

Tensor::Tensor(Storage storage, DType dtype, Dims shape, Dims strides, std::int64_t offset,
               TensorFlags flags) {
  auto layout =
      proto::Layout::make(dtype, std::move(shape), std::move(strides), offset, storage.size_bytes());
  state_ = std::make_shared<detail::TensorState>(
      detail::TensorState{std::move(storage), std::move(layout), flags});
}

const Storage& Tensor::storage() const { return state_->storage; }
DType Tensor::dtype() const { return state_->layout.dtype(); }
const Dims& Tensor::shape() const { return state_->layout.shape(); }
const Dims& Tensor::strides() const { return state_->layout.strides(); }
std::int64_t Tensor::offset() const { return state_->layout.offset(); }
TensorFlags Tensor::flags() const { return state_->flags; }
std::int64_t Tensor::numel() const { return state_->layout.numel(); }
std::uint64_t Tensor::size_bytes() const { return static_cast<std::uint64_t>(numel()) * item_size(dtype()); }
bool Tensor::is_contiguous() const { return state_->layout.is_contiguous(); }

void Tensor::check_element(std::optional<DType> type, std::size_t bytes) const {
  if (type && type != dtype() && has_builtin_type(dtype())) {
    throw base::invalid("cannot read a {} tensor as {}", to_string(dtype()), to_string(*type));
  }
  if (bytes != item_size(dtype())) {
    throw base::invalid("cannot read a {} tensor as a type of {} bytes", to_string(dtype()), bytes);
  }
}

void* Tensor::address(bool for_writing) const {
  StorageState& memory = *Access::state(storage());
  if (memory.spec.kind == StorageKind::meta)
    throw base::invalid("a meta tensor has no bytes. Materialize it first.");
  if (for_writing && memory.readonly) {
    throw base::error(ErrorCode::permission_denied, "the tensor is readonly. Ask for data<const T>().");
  }
  if (state_->layout.extent().bytes() == 0) return nullptr;
  return memory.address() + static_cast<std::uint64_t>(offset()) * item_size(dtype());
}

void Tensor::copy_to(void* destination) const {
  const void* first = data<const void>();
  if (first == nullptr) return;
  if (storage().kind() == StorageKind::cuda) return download(*this, static_cast<std::byte*>(destination));
  Gather(*this).copy(static_cast<const std::byte*>(first), static_cast<std::byte*>(destination));
}

Tensor wrap(void* data, Dims shape, DType dtype, std::shared_ptr<const void> owner) {
  return wrap_memory(data, std::move(shape), dtype, false, std::move(owner));
}

Tensor wrap(void* data, Dims shape, DType dtype, Device device, std::shared_ptr<const void> owner) {
  return wrap_memory(data, std::move(shape), dtype, false, std::move(owner), device);
}

Tensor wrap(const void* data, Dims shape, DType dtype, std::shared_ptr<const void> owner) {
  return wrap_memory(const_cast<void*>(data), std::move(shape), dtype, true, std::move(owner));
}

}  // namespace tensorbus
