#pragma once

#include <algorithm>
#include <memory>

#include <tensorbus/tensor.h>

#include "client/python/native/support/bindings.h"
#include "client/python/native/value/exported_addresses.h"

namespace tensorbus::python {

struct PrivateView;

// tensorbus.Tensor.
struct PyTensor {
  Tensor tensor;
  // From its first use as a buffer. NumPy keeps the object and releases the buffer at once.
  std::shared_ptr<ExportedAddress> address_record{};
  // For a view of a readonly cpu storage, once it has been received or exported.
  std::shared_ptr<PageSet> page_set{};
  // For a framework's view in those pages: the bytes that it sees, with its own writes.
  std::shared_ptr<PrivateView> as_seen{};

  // The page set, which is made if need be. Null unless the storage is readonly and on the cpu.
  const std::shared_ptr<PageSet>& own_page_set() {
    if (!page_set && PrivatePages::can_map(tensor.storage())) page_set = std::make_shared<PageSet>();
    return page_set;
  }
};

inline bool runs_backwards(const Tensor& tensor) {
  return std::ranges::any_of(tensor.strides(), [](std::int64_t stride) { return stride < 0; });
}

inline Tensor all_bytes(const Storage& storage) {
  return {storage, DType::uint8, {static_cast<std::int64_t>(storage.size_bytes())}, {1}};
}

inline Dims byte_strides(const Tensor& tensor) {
  const auto item = static_cast<std::int64_t>(item_size(tensor.dtype()));
  Dims strides = tensor.strides();
  for (std::int64_t& stride : strides) {
    // Only a stride that is never stepped along can overflow.
    if (__builtin_mul_overflow(stride, item, &stride)) stride = 0;
  }
  return strides;
}

nb::object as_tuple(const Dims& numbers);

// buffer.cpp: the buffer protocol.
int get_buffer(PyObject* exporter, Py_buffer* buffer, int request) noexcept;
void release_buffer(PyObject* exporter, Py_buffer* buffer) noexcept;

// dlpack.cpp: capsules.
nb::object to_capsule(PyTensor& leaf, bool is_versioned = false);
// Of a writable, row-major copy.
nb::object copy_to_capsule(const Tensor& tensor, bool is_versioned);

}  // namespace tensorbus::python
