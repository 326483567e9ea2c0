#include <dlpack/dlpack.h>
#include <tensorbus/tensor.h>

#include <unordered_map>

#include "base/errors.h"
#include "base/fork_hooks.h"
#include "client/src/value/storage_state.h"

namespace tensorbus {
namespace {

// From DLPack 1.1. The header that distributions ship is older, and its structs are the same.
enum NewerTypeCode : std::uint8_t {
  code_bool = 6,
  code_float8_e4m3fn = 10,
  code_float8_e4m3fnuz = 11,
  code_float8_e5m2 = 12,
  code_float8_e5m2fnuz = 13,
  code_float8_e8m0fnu = 14,
  code_float4_e2m1fn = 17,
};

DLDataType dlpack_type(DType dtype) {
  const auto whole = [&](std::uint8_t code) {
    return DLDataType{code, static_cast<std::uint8_t>(8 * item_size(dtype)), 1};
  };
  switch (dtype) {
    case DType::boolean:
      return whole(code_bool);
    case DType::int8:
    case DType::int16:
    case DType::int32:
    case DType::int64:
      return whole(kDLInt);
    case DType::uint8:
    case DType::uint16:
    case DType::uint32:
    case DType::uint64:
      return whole(kDLUInt);
    case DType::float16:
    case DType::float32:
    case DType::float64:
      return whole(kDLFloat);
    case DType::bfloat16:
      return whole(kDLBfloat);
    case DType::complex32:
    case DType::complex64:
    case DType::complex128:
      return whole(kDLComplex);
    case DType::float8_e4m3fn:
      return whole(code_float8_e4m3fn);
    case DType::float8_e4m3fnuz:
      return whole(code_float8_e4m3fnuz);
    case DType::float8_e5m2:
      return whole(code_float8_e5m2);
    case DType::float8_e5m2fnuz:
      return whole(code_float8_e5m2fnuz);
    case DType::float8_e8m0fnu:
      return whole(code_float8_e8m0fnu);
    case DType::float4_e2m1fn_x2:
      return {code_float4_e2m1fn, 4, 2};
    default:
      throw base::invalid("DLPack has no type for {}", to_string(dtype));
  }
}

// The pages that all exports of the storage share, unless their callers bring others.
std::shared_ptr<const PrivatePages> common_pages(const Storage& storage) {
  // Never destroyed, because a consumer may free an export at any point of the exit.
  static auto* const all =
      new std::unordered_map<const detail::StorageState*, std::weak_ptr<const PrivatePages>>;
  const detail::StorageState* const key = detail::Access::state(storage).get();
  std::mutex& mutex = base::mutex_of(base::ForkStage::common_pages);
  const auto forget = [key, &mutex](const PrivatePages* pages) {
    const std::unique_ptr<const PrivatePages> doomed(pages);
    const std::lock_guard held(mutex);
    // A later export may have put new pages there since these lost their last user.
    if (const auto found = all->find(key); found != all->end() && found->second.expired()) all->erase(found);
  };
  const std::lock_guard held(mutex);
  if (const auto found = all->find(key); found != all->end()) {
    if (auto common = found->second.lock()) return common;
  }
  std::shared_ptr<const PrivatePages> fresh(new PrivatePages(storage), forget);
  (*all)[key] = fresh;
  return fresh;
}

struct Export {
  explicit Export(const Tensor& view) : tensor(view), shape(view.shape()), strides(view.strides()) {}

  Tensor tensor;
  Dims shape;
  Dims strides;
  std::shared_ptr<const PrivatePages> pages;
  DLManagedTensor managed{};
};

}  // namespace

DLManagedTensor* Tensor::to_dlpack(std::shared_ptr<const PrivatePages> pages) const {
  if (pages && pages->storage() != storage()) throw base::invalid("those are the pages of another storage");
  if (flags().conjugate || flags().negative) {
    throw base::invalid("DLPack cannot carry the conjugate and negative flags, so its values would be wrong");
  }
  auto exported = std::make_unique<Export>(*this);
  void* first = address(false);
  const Device device = storage().device();
  const bool is_on_host = device.kind() == StorageKind::cpu;
  if (first != nullptr && PrivatePages::can_map(storage())) {
    exported->pages = pages ? std::move(pages) : common_pages(storage());
    first =
        exported->pages->data() + (static_cast<std::byte*>(first) - detail::Access::state(storage())->data);
  }
  // Consumers differ on byte_offset, so the pointer is the view's own.
  exported->managed.dl_tensor = {.data = first,
                                 .device = {is_on_host ? kDLCPU : kDLCUDA, device.index()},
                                 .ndim = static_cast<int>(shape().size()),
                                 .dtype = dlpack_type(dtype()),
                                 .shape = exported->shape.data(),
                                 .strides = exported->strides.data(),
                                 .byte_offset = 0};
  exported->managed.manager_ctx = exported.get();
  exported->managed.deleter = [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); };
  return &exported.release()->managed;
}

}  // namespace tensorbus
