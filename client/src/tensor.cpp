#include <tensorbus/tensor.h>

#include <cstring>

#include "client/src/allocation.h"
#include "client/src/state.h"
#include "proto/errors.h"
#include "proto/limits.h"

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
                              std::shared_ptr<const void> owner) {
  if (data == nullptr && bytes > 0) throw proto::invalid("a null pointer cannot hold {} bytes", bytes);
  return std::make_shared<StorageState>(proto::StorageSpec{.id = {}, .bytes = bytes},
                                        static_cast<std::byte*>(data), readonly, std::move(owner));
}

SharedStorage allocate_private(std::uint64_t bytes) {
  constexpr std::align_val_t alignment{proto::storage_alignment};
  void* data = operator new(bytes, alignment, std::nothrow);
  if (data == nullptr) throw proto::system_failure(fmt::format("allocate {} bytes", bytes), ENOMEM);
  return private_storage(data, bytes, false,
                         {data, [](void* memory) { operator delete(memory, alignment); }});
}

Tensor wrap_memory(void* data, Dims shape, DType dtype, bool readonly, std::shared_ptr<const void> owner) {
  proto::Layout layout = proto::Layout::dense(dtype, std::move(shape));
  SharedStorage storage = private_storage(data, layout.extent().end, readonly, std::move(owner));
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

}  // namespace

std::optional<std::string> Storage::id() const {
  if (!state_->connection) return std::nullopt;
  return fmt::format("{:016x}{:016x}", state_->spec.id.high, state_->spec.id.low);
}

StorageKind Storage::kind() const { return state_->spec.kind; }
std::uint64_t Storage::size_bytes() const { return state_->spec.bytes; }
bool Storage::readonly() const { return state_->readonly; }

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
    throw proto::invalid("cannot read a {} tensor as {}", to_string(dtype()), to_string(*type));
  }
  if (bytes != item_size(dtype())) {
    throw proto::invalid("cannot read a {} tensor as a type of {} bytes", to_string(dtype()), bytes);
  }
}

void* Tensor::address(bool for_writing) const {
  const StorageState& memory = *Access::state(storage());
  if (memory.spec.kind == StorageKind::meta) throw proto::invalid("a meta tensor has no bytes");
  if (for_writing && memory.readonly) {
    throw proto::error(ErrorCode::permission_denied, "the tensor is readonly. Ask for data<const T>().");
  }
  if (state_->layout.extent().bytes() == 0) return nullptr;
  return memory.data + static_cast<std::uint64_t>(offset()) * item_size(dtype());
}

void Tensor::copy_to(void* destination) const {
  if (const void* first = data<const void>()) {
    Gather(*this).copy(static_cast<const std::byte*>(first), static_cast<std::byte*>(destination));
  }
}

Tensor Tensor::contiguous() const {
  if (is_contiguous()) return *this;
  const StorageState& original = *Access::state(storage());
  SharedStorage copy = original.connection
                           ? detail::allocate(*original.connection, original.spec.kind, size_bytes())
                           : allocate_private(size_bytes());
  if (original.spec.kind != StorageKind::meta) copy_to(copy->data);
  return Access::tensor(std::move(copy), proto::Layout::dense(dtype(), shape()), flags());
}

Tensor wrap(void* data, Dims shape, DType dtype, std::shared_ptr<const void> owner) {
  return wrap_memory(data, std::move(shape), dtype, false, std::move(owner));
}

Tensor wrap(const void* data, Dims shape, DType dtype, std::shared_ptr<const void> owner) {
  return wrap_memory(const_cast<void*>(data), std::move(shape), dtype, true, std::move(owner));
}

}  // namespace tensorbus
