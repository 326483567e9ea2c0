#include <dlpack/dlpack.h>
#include <tensorbus/tensor.h>

#include "client/src/connection.h"
#include "proto/errors.h"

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
      throw proto::invalid("DLPack has no type for {}", to_string(dtype));
  }
}

// One use of a sealed storage's copy-on-write bytes. The last one undoes all writes to them.
class Scratch {
 public:
  explicit Scratch(detail::SharedStorage storage)
      : storage_(std::move(storage)), data_(mapping().scratch() + storage_->spec.offset) {
    const detail::Lock lock = storage_->connection->lock();
    ++storage_->scratch_users;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    const detail::Lock lock = storage_->connection->lock();
    if (--storage_->scratch_users == 0) mapping().reset_scratch(storage_->spec.offset, storage_->spec.bytes);
  }

  [[nodiscard]] void* in_place_of(const void* original) const {
    return data_ + (static_cast<const std::byte*>(original) - storage_->data);
  }

 private:
  [[nodiscard]] const detail::Mapping& mapping() const {
    return *static_cast<const detail::Mapping*>(storage_->memory.get());
  }

  detail::SharedStorage storage_;
  std::byte* data_;
};

struct Export {
  explicit Export(const Tensor& view) : tensor(view), shape(view.shape()), strides(view.strides()) {}

  Tensor tensor;
  Dims shape;
  Dims strides;
  std::optional<Scratch> scratch;
  DLManagedTensor managed{};
};

}  // namespace

DLManagedTensor* Tensor::to_dlpack() const {
  if (flags().conjugate || flags().negative) {
    throw proto::invalid(
        "DLPack cannot carry the conjugate and negative flags, so its values would be wrong");
  }
  auto exported = std::make_unique<Export>(*this);
  void* first = address(false);
  const detail::SharedStorage& memory = detail::Access::state(storage());
  const Device device = storage().device();
  const bool is_on_host = device.kind() == StorageKind::cpu;
  if (first != nullptr && is_on_host && memory->readonly && memory->connection)
    first = exported->scratch.emplace(memory).in_place_of(first);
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
